import shutil

import pytest
import torch
from lightning.pytorch import Callback

from batchwell.callbacks import ResultsWriter
from batchwell.cli import main
from tests.release import cases
from tests.support.commands import FIT, checkpoint, refusal, results
from tests.support.jobs import Net, train
from tests.support.numbers import Numbers

pytestmark = pytest.mark.usefixtures("mnist")


class PrintsRate(Callback):
    def on_before_optimizer_step(self, trainer, model, optimizer):
        trainer.print(f"A step at the rate {optimizer.param_groups[0]['lr']:.4f}")


def settings(run):
    return checkpoint(run=run)["optimizer_states"][0]["param_groups"][0]


@pytest.mark.parametrize("schedule", ["stages", "cosine"])
def test_changed_settings_go_on_as_in_a_run_that_always_had_them(capsys, schedule):
    job = [*FIT, f"--model.schedule={schedule}", "--model.schedule_epochs=9", "--ckpt_path=last"]
    changes = ["--model.learning_rate=0.02", "--model.betas=[0.5,0.9]", "--model.eps=0.1"]
    main([*job, "--trainer.max_epochs=2", "--trainer.default_root_dir=changed"])
    for epochs in (3, 5):
        for run in ("changed", "always"):
            main([*job, *changes, f"--trainer.max_epochs={epochs}", f"--trainer.default_root_dir={run}"])
        assert settings("changed") == {**settings("always"), "lr": pytest.approx(settings("always")["lr"])}
    messages = capsys.readouterr().err
    assert messages.count("continues with lr=0.02 in place of the checkpoint's 0.001") == 1
    assert "schedule has changed" not in messages
    assert [stage["model_options"]["eps"] for stage in results("changed")["protocol"]["training"]][1:] == [0.1]


def test_a_released_checkpoint_takes_a_new_rate(tmp_path):
    cases.write_data(tmp_path / "data")
    shutil.copytree(cases.PINS / "runs" / "vae", "run")
    main(["fit", "--config=run", "--ckpt_path=last", "--trainer.max_steps=3", "--model.learning_rate=0.005"])
    assert settings("run")["lr"] == pytest.approx(0.005)


def test_another_formula_for_the_rate_applies_from_the_first_step(capsys):
    main([*FIT, "--trainer.max_steps=3"])
    flags = ["--model.schedule=cosine", "--model.schedule_epochs=3", "--model.learning_rate=0.1"]
    main([*FIT, *flags, "--trainer.max_steps=4", "--ckpt_path=last", f"--trainer.callbacks+={__name__}.PrintsRate"])
    assert "at the rate 0.0750" in capsys.readouterr().out


def test_another_schedule_is_refused(corpora, capsys):
    job = ["fit", "--config=youtube8m-logistic", f"--data.data_dir={corpora}/youtube8m", "--data.num_classes=16"]
    main([*job, "--trainer.max_epochs=1", "--model.decay_every_steps=5"])
    message = refusal(capsys, *job, "--trainer.max_epochs=2", "--ckpt_path=last", "--model.decay_every_steps=7")
    assert "Cannot resume: the learning rate schedule was" in message


def test_a_users_own_model_is_treated_alike(tmp_path):
    def job(kind, rate):
        class Own(Net):
            def configure_optimizers(self):
                return kind(self.parameters(), rate)

        return lambda: (Own(), Numbers())

    saved = train(job(torch.optim.Adam, 0.01), save_in=tmp_path, callbacks=[ResultsWriter()]).checkpoints["e1b2"]
    resumed = train(job(torch.optim.Adam, 0.5), resume=saved, callbacks=[ResultsWriter()])
    assert resumed.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.5)
    with pytest.raises(ValueError, match=r"optimizer was \['Adam'\] and is now \['SGD'\]"):
        train(job(torch.optim.SGD, 0.01), resume=saved, callbacks=[ResultsWriter()])


def test_a_run_that_stopped_early_stays_ended_until_it_is_given_more_patience(capsys):
    def fit(patience, start="last"):
        stopping = ["--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=val/nll"]
        stopping += ["--trainer.callbacks.min_delta=1000", f"--trainer.callbacks.patience={patience}"]
        main([*FIT, *stopping, "--trainer.max_epochs=9", f"--ckpt_path={start}"])
        return checkpoint()["global_step"]

    assert [fit(1), fit(1), fit(1), fit(3), fit(3)] == [4, 4, 4, 8, 8]
    assert capsys.readouterr().err.count("EarlyStopping has ended this run") == 3
    torch.save(checkpoint("best"), "runs/mnist-iwae/checkpoints/mid.ckpt")
    assert fit(3, "runs/mnist-iwae/checkpoints/mid.ckpt") == 8  # it was saved just before the end of its epoch
