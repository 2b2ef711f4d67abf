from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from batchwell.callbacks import LastCheckpoint, StopOnNaN
from batchwell.cli import main
from batchwell.models import VAE
from tests.support.commands import FIT, RUN, checkpoint, contents, refusal, results
from tests.support.helpers import quiet_trainer
from tests.support.jobs import Net
from tests.support.numbers import Numbers
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.usefixtures("mnist")


class Diverges(VAE):
    """Its loss is NaN at one step, with gradients that stay finite."""

    def __init__(self, step: int = 0, **options):
        super().__init__(**options)
        self.step = step

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + (torch.nan if self.global_step + 1 == self.step else 0)


class SpoilsWeights(Callback):
    def on_before_zero_grad(self, trainer, model, optimizer):
        if trainer.global_step == 3:
            optimizer.register_step_post_hook(lambda *args: next(model.parameters()).data.fill_(torch.inf))


def diverging(step):
    return [FIT[0], FIT[1], f"--model={__name__}.Diverges", *FIT[2:], f"--model.step={step}"]


@pytest.mark.parametrize(
    ("command", "message", "saved"),
    [
        (diverging(3), "loss is NaN or infinite at step 3.", 2),
        (diverging(4), "loss is NaN or infinite at step 4.", 2),
        ([*diverging(4), "--checkpoint_every_n_steps=1"], "at step 4.", 3),
        ([*diverging(3), "--data.val_size=0"], "at step 3.", 2),
        ([*FIT, f"--trainer.callbacks+={__name__}.SpoilsWeights"], "weights are NaN or infinite after step 4.", 2),
    ],
)
def test_divergence_stops_the_run_and_spares_its_checkpoints(capsys, command, message, saved):
    assert message in refusal(capsys, *command, "--trainer.max_epochs=3")
    assert checkpoint()["global_step"] == saved
    if "--data.val_size=0" not in command:
        assert checkpoint("best")["global_step"] == results()["protocol"]["training_steps"] == 2


def test_a_run_that_diverges_at_once_overwrites_nothing(capsys):
    main([*FIT, "--trainer.max_epochs=1"])
    before = contents(RUN)
    assert "at step 1." in refusal(capsys, *diverging(1), "--overwrite")
    flags = ["--overwrite", "--trainer.accumulate_grad_batches=2", "--model.learning_rate=.inf"]
    assert "after step 1." in refusal(capsys, *FIT, *flags)
    assert contents(RUN) == before


def test_losses_are_read_only_at_intervals(monkeypatch):
    checks = []
    monkeypatch.setattr(StopOnNaN, "check_losses", lambda self, trainer: checks.append(trainer.global_step))
    quiet_trainer(callbacks=[StopOnNaN(10)], max_epochs=1).fit(Net(), Numbers(train=100, val=0))
    assert checks == [1, 11, 21, 25]


def diverge_on_the_second_rank(folder):
    class Lopsided(Net):
        def training_step(self, batch):
            return super().training_step(batch) + (torch.nan if (self.global_rank, self.global_step) == (1, 4) else 0)

    callbacks = [StopOnNaN(), LastCheckpoint()]
    trainer = quiet_trainer(devices=2, callbacks=callbacks, enable_checkpointing=True, default_root_dir=folder)
    with pytest.raises(ValueError, match="NaN") as caught:
        trainer.fit(Lopsided(), Numbers())
    return str(caught.value)


@pytest.mark.matrix
def test_every_rank_stops_together():
    assert all("at step 5." in message for message in on_ranks(2, diverge_on_the_second_rank, Path.cwd()))
    assert checkpoint(run=".")["global_step"] == 3
