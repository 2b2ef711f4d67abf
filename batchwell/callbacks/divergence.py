"""Stopping a run whose loss or weights are no longer finite."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

_ADVICE = "The run stops, and its checkpoints stay as they were. Lower the learning rate, or look for NaN in the data."


class StopOnNaN(Callback):
    """Raises a ValueError that names the first step whose loss is NaN or infinite, and checks the weights too.

    The losses stay on the device between checks, which come at intervals, before validation and before a checkpoint.

    Args:
        every_n_batches: The interval.
    """

    def __init__(self, every_n_batches: int = 100) -> None:
        self.every_n_batches = every_n_batches
        self._losses: list[tuple[int, Tensor]] = []
        self._num_batches = self._step = self._first_step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._losses, self._num_batches = [], 0
        self._step = self._first_step = trainer.global_step + 1

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
        # A gradient scaler skips a step that overflows, and recovers.
        if isinstance(loss, Tensor) and getattr(trainer.precision_plugin, "scaler", None) is None:
            self._losses.append((self._step, loss.detach()))
        if self._step == self._first_step:  # this is the step that lets --overwrite remove an earlier run
            require_finite(trainer)
        elif self._num_batches % self.every_n_batches == 0:
            self.check_losses(trainer)
        self._num_batches, self._step = self._num_batches + 1, trainer.global_step + 1

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            require_finite(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        require_finite(trainer)

    def check_losses(self, trainer: Trainer) -> None:
        """Reads the losses since the last check. Every rank must call it."""
        losses, self._losses = self._losses, []
        finite = torch.stack([loss.sum() for _, loss in losses]).isfinite().tolist() if losses else []
        first = min((step for (step, _), is_finite in zip(losses, finite, strict=True) if not is_finite), default=0)
        if trainer.strategy.reduce_boolean_decision(first > 0, all=False):
            of_ranks = trainer.strategy.all_gather(torch.tensor([first], device=trainer.strategy.root_device))
            raise ValueError(f"The loss is NaN or infinite at step {int(of_ranks[of_ranks > 0].min())}. {_ADVICE}")


def require_finite(trainer: Trainer) -> None:
    """Raises unless the weights, and any losses that a `StopOnNaN` holds, are finite. Every rank must call it."""
    for callback in getattr(trainer, "callbacks", ()):
        if isinstance(callback, StopOnNaN):
            callback.check_losses(trainer)
    model = trainer.lightning_module
    flags = [weights.isfinite().all() for weights in model.parameters()]
    flags += [~buffer.isnan().any() for buffer in model.buffers()]  # a mask may hold infinities
    if not trainer.strategy.reduce_boolean_decision(not flags or bool(torch.stack(flags).all())):
        raise ValueError(f"The weights are NaN or infinite after step {trainer.global_step}. {_ADVICE}")
