"""A run's two checkpoints. Each has a callback of its own, so that `last.ckpt` never waits for a better score."""

import io
import math
import os
from pathlib import Path
from typing import Any
from weakref import proxy

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException

from batchwell.callbacks.divergence import require_finite


class _RunCheckpoint(ModelCheckpoint):
    """Shows Lightning both files, whichever of the two callbacks it asks, and saves nothing by itself."""

    def __init__(self, dirpath: str | Path | None) -> None:
        super().__init__(dirpath, save_top_k=0, every_n_epochs=0)
        self._given_dirpath = self.dirpath
        self._find_files()

    @property
    def state_key(self) -> str:
        return type(self).__qualname__

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.dirpath = str(self._folder(trainer))
        self._find_files()

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        # Lightning asks before `setup`, and would look in the logger's folder.
        return {str(self._folder(trainer) / "last.ckpt")}

    def _folder(self, trainer: Trainer) -> Path:
        return Path(self._given_dirpath or Path(trainer.default_root_dir, "checkpoints"))

    def _find_files(self) -> None:
        best, last = (Path(self.dirpath or "", f"{name}.ckpt") for name in ("best", "last"))
        self.best_model_path = str(best) if self.dirpath and best.exists() else ""
        self.last_model_path = str(last) if self.dirpath and last.exists() else ""

    def _save(self, trainer: Trainer, name: str) -> None:
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        require_finite(trainer)
        strategy, usual = trainer.strategy, trainer.strategy.checkpoint_io
        strategy.checkpoint_io = _WriteBeside() if type(usual) is TorchCheckpointIO else usual
        try:
            trainer.save_checkpoint(self._folder(trainer) / f"{name}.ckpt", weights_only=False)
        finally:
            strategy.checkpoint_io = usual
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, _RunCheckpoint):
                callback._find_files()
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.save()  # a resume continues from here, so the logs must reach this far
            logger.after_save_checkpoint(proxy(self))


class LastCheckpoint(_RunCheckpoint):
    """Keeps `checkpoints/last.ckpt` fresh: at intervals, after each epoch and, in a single process, on SIGTERM.

    Args:
        every_n_steps: The interval, in optimizer steps.
        dirpath: The folder; by default `checkpoints` in the Trainer's `default_root_dir`.
    """

    def __init__(self, every_n_steps: int = 500, dirpath: str | Path | None = None) -> None:
        super().__init__(dirpath)
        self.every_n_steps = every_n_steps
        self._step_before_batch = 0

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self._step_before_batch = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        # True only right after an optimizer step, never within an accumulation window.
        if trainer.global_step // self.every_n_steps > self._step_before_batch // self.every_n_steps:
            self._save(trainer, "last")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, "last")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # It puts the averaged weights in place only now.
        if any(isinstance(callback, StochasticWeightAveraging) for callback in getattr(trainer, "callbacks", ())):
            self._save(trainer, "last")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # Saving takes every rank, and a signal may have reached only some.
        if isinstance(exception, SIGTERMException) and trainer.world_size == 1 and trainer.state.fn == "fit":
            self._save(trainer, "last")


class BestCheckpoint(_RunCheckpoint):
    """Keeps `checkpoints/best.ckpt`, by the validation score that the model's `monitor` names, if it has one.

    Args:
        dirpath: The folder; by default `checkpoints` in the Trainer's `default_root_dir`.
    """

    def __init__(self, dirpath: str | Path | None = None) -> None:
        super().__init__(dirpath)
        self.best_score: float | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_branch = trainer.ckpt_path and Path(trainer.ckpt_path).resolve().parent != self._folder(trainer).resolve()
        if trainer.strategy.broadcast(bool(is_branch) or not self.best_model_path):
            self.best_score = None  # the score came with a checkpoint, but its best.ckpt is not here

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        name, mode = getattr(pl_module, "monitor", (None, None))
        if trainer.state.fn != "fit" or trainer.sanity_checking or name not in trainer.callback_metrics:
            return
        score: float = trainer.strategy.broadcast(trainer.callback_metrics[name].item())
        best = self.best_score
        if math.isfinite(score) and (best is None or (score < best if mode == "min" else score > best)):
            self.best_score, self.best_model_score = score, torch.tensor(score)
            self._save(trainer, "best")

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_score = state_dict["best_score"]
        self.best_model_score = None if self.best_score is None else torch.tensor(self.best_score)


class _WriteBeside(TorchCheckpointIO):
    """Lightning stages a file in the system's temporary folder, which may be small, and from where a move is a copy."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.stem}.partial")  # one name, so that kills leave no pile of them
        contents = io.BytesIO()  # written by torch itself, a full disk would be an obscure RuntimeError
        torch.save(checkpoint, contents)
        try:
            with partial.open("wb") as file:
                file.write(contents.getbuffer())
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
