"""A run's two checkpoints. Each has a callback of its own, so that `last.ckpt` never waits for a better score."""

import math
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, StochasticWeightAveraging
from lightning.pytorch.utilities.exceptions import SIGTERMException


class LastCheckpoint(Checkpoint):
    """Keeps `checkpoints/last.ckpt` fresh: at intervals, after each epoch and, in a single process, on SIGTERM.

    Args:
        every_n_steps: The interval, in optimizer steps.
    """

    def __init__(self, every_n_steps: int = 500) -> None:
        self.every_n_steps = every_n_steps
        self._step_before_batch = 0

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self._step_before_batch = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        # True only right after an optimizer step, never within an accumulation window.
        if trainer.global_step // self.every_n_steps > self._step_before_batch // self.every_n_steps:
            _save(trainer, "last")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _save(trainer, "last")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # It puts the averaged weights in place only now.
        if any(isinstance(callback, StochasticWeightAveraging) for callback in getattr(trainer, "callbacks", ())):
            _save(trainer, "last")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # Saving takes every rank, and a signal may have reached only some.
        if isinstance(exception, SIGTERMException) and trainer.world_size == 1 and trainer.state.fn == "fit":
            _save(trainer, "last")


class BestCheckpoint(Checkpoint):
    """Keeps `checkpoints/best.ckpt`, by the validation score that the model's `monitor` names, if it has one."""

    def __init__(self) -> None:
        self.best_score: float | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        name, mode = getattr(pl_module, "monitor", (None, None))
        if trainer.state.fn != "fit" or trainer.sanity_checking or name not in trainer.callback_metrics:
            return
        score: float = trainer.strategy.broadcast(trainer.callback_metrics[name].item())
        best = self.best_score
        if not math.isnan(score) and (best is None or (score < best if mode == "min" else score > best)):
            self.best_score = score
            _save(trainer, "best")

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_score = state_dict["best_score"]


def _save(trainer: Trainer, name: str) -> None:
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        return
    # Lightning stages the file in the system's temporary folder, from where a move may be a copy that a kill can cut.
    path = Path(trainer.default_root_dir, "checkpoints", f"{name}.ckpt")
    partial = path.with_name(f".{name}.partial")
    trainer.save_checkpoint(partial, weights_only=False)
    if trainer.is_global_zero:
        partial.replace(path)
