"""A schedule that ends at zero follows the Trainer's length, unless it is given one."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import LambdaCallback

from batchwell import configs, models
from batchwell.datamodules import BinarizedArrayDataModule, TIMITDataModule
from tests.support.helpers import quiet_trainer
from tests.support.records import training_stages

pytestmark = pytest.mark.usefixtures("mnist")

KINDS = ["conv", "cosine", "speech"]


@pytest.fixture
def job(corpus):
    """A model with a rate of 1e-3, and its data."""

    def make(kind, **options):
        torch.manual_seed(0)
        if kind == "speech":
            model = models.SpeechCTC(hidden_size=2, num_layers=1, schedule="cosine", dropout=0)
            return model, TIMITDataModule(corpus, max_frames=None, batch_size=1, train_subset=2)
        conv = partial(models.ConvVAE, channels=2, hidden_size=2, latent_size=2, warmup_steps=0, learning_rate=1e-3)
        model = conv(**options) if kind == "conv" else models.VAE(hidden_sizes=[2], schedule=kind, **options)
        return model, BinarizedArrayDataModule(np.random.default_rng(0).random((4, 4, 4)), val_size=0, batch_size=2)

    return make


def rates_of(model, data, *, resume=None, callbacks=(), **options):
    """The rate of each step, as a share of 1e-3. An epoch is two batches."""
    rates = []
    note = LambdaCallback(on_before_optimizer_step=lambda _, __, adam: rates.append(adam.param_groups[0]["lr"]))
    trainer = quiet_trainer(callbacks=[note, *callbacks], limit_val_batches=0, **options)
    trainer.fit(model, data, ckpt_path=resume)
    return [rate / 1e-3 for rate in rates], trainer


def expected(kind, epochs):
    if kind == "conv":
        return [1 - step / (2 * epochs) for step in range(2 * epochs)]
    return [(1 + math.cos(math.pi * (step // 2) / epochs)) / 2 for step in range(2 * epochs)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [{"max_epochs": 4}, {"max_steps": 8}, {"max_epochs": -1, "max_steps": 8}])
def test_the_rate_falls_over_the_run(job, kind, length, caplog):
    assert rates_of(*job(kind), **length)[0] == pytest.approx(expected(kind, 4))
    assert "learning rate is 0" not in caplog.text


@pytest.mark.parametrize("kind", KINDS)
def test_max_steps_only_pauses_a_run_that_has_max_epochs(job, kind):
    assert rates_of(*job(kind), max_epochs=70, max_steps=5)[0] == pytest.approx(expected(kind, 70)[:5])


@pytest.mark.parametrize("kind", KINDS)
def test_max_steps_counts_optimizer_steps(job, kind):
    assert rates_of(*job(kind), max_steps=4, accumulate_grad_batches=2)[0] == pytest.approx(expected(kind, 4)[::2])


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_of_max_steps_resumes_exactly(job, kind):
    whole, resumed = job(kind), job(kind)
    save = LambdaCallback(on_train_batch_end=lambda trainer, *_: trainer.save_checkpoint(f"{trainer.global_step}.ckpt"))
    rates = rates_of(*whole, max_steps=8, callbacks=[save])[0]
    assert rates_of(*resumed, max_steps=8, resume="3.ckpt")[0] == rates[3:]
    torch.testing.assert_close(resumed[0].state_dict(), whole[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_an_unknown_length_is_refused(job, kind):
    with pytest.raises(ValueError, match=r"end of training, which is not known\. Set the Trainer's max_epochs"):
        rates_of(*job(kind), max_time={"minutes": 1})
    model, data = job(kind)
    data.prepare_data()
    data.setup("fit")
    model.use_spec(data.spec)
    with pytest.raises(ValueError, match="not known"):
        model.configure_optimizers()


@pytest.mark.parametrize("kind", ["conv", "cosine"])
@pytest.mark.parametrize("length", [{"max_epochs": 3}, {"max_steps": 6}])
def test_a_given_length_stays_and_a_longer_run_is_told(job, kind, length, caplog):
    assert rates_of(*job(kind, schedule_epochs=2), **length)[0] == pytest.approx([*expected(kind, 2), 0, 0])
    assert "The learning rate is 0 after epoch 2 of 3" in caplog.text


def test_the_papers_stages_do_not_follow_the_run(job):
    model, data = job("stages")
    assert rates_of(model, data, max_epochs=2)[0] == pytest.approx([1, 1, 10 ** (-1 / 7), 10 ** (-1 / 7)])
    assert training_stages(model)[0]["model_options"]["schedule_epochs"] == 3280


@pytest.mark.parametrize("kind", KINDS)
def test_a_finished_run_that_is_extended_learns_again_and_records_both_schedules(job, kind):
    rates_of(*job(kind), max_epochs=2)[1].save_checkpoint("done.ckpt")
    model, data = job(kind)
    assert rates_of(model, data, max_epochs=4, resume="done.ckpt")[0] == pytest.approx(expected(kind, 4)[4:])
    assert [(stage["steps"], stage["max_epochs"]) for stage in training_stages(model)] == [(4, 2), (4, 4)]


@pytest.mark.parametrize("kind", ["conv", "cosine"])
def test_following_the_run_is_the_same_as_being_given_its_length(job, kind):
    given, following = job(kind, schedule_epochs=7), job(kind)
    assert rates_of(*given, max_epochs=7)[0] == rates_of(*following, max_epochs=7)[0]
    assert training_stages(given[0]) == training_stages(following[0])


def test_no_shipped_config_fixes_the_length_of_its_schedule():
    shipped = [yaml.safe_load(path.read_text()) for path in Path(configs.__file__).parent.glob("*.yaml")]
    assert len(shipped) > 20
    assert not any("schedule_epochs" in config["model"].get("init_args", {}) for config in shipped)
