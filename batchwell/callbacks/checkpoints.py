"""A run's two checkpoints. Each has a callback of its own, so that `last.ckpt` never waits for a better score."""

import io
import logging
import math
import os
import shutil
from pathlib import Path
from typing import Any
from weakref import proxy

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException

from batchwell.callbacks.divergence import require_finite
from batchwell.saving.redaction import drop_hidden, redact
from batchwell.saving.whole_files import keep_copy
from batchwell.training.checkpoint_files import is_runs_own, newest_checkpoint, requeue_checkpoints, saved_step
from batchwell.training.install import make_exact

log = logging.getLogger(__name__)


class _RunCheckpoint(ModelCheckpoint):
    """Shows Lightning both files, whichever of the two callbacks it asks, and saves nothing by itself.

    Once training has taken a step, the file of an earlier run, or of a later point of this one, is kept aside.
    """

    _name: str

    def __init__(self, dirpath: str | Path | None) -> None:
        super().__init__(dirpath, save_top_k=0, every_n_epochs=0)
        self._given_dirpath = self.dirpath
        self._first_step: int | None = None  # until training has passed it
        self._find_files()

    @property
    def state_key(self) -> str:
        return type(self).__qualname__

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        make_exact(trainer)
        self.dirpath = str(self._folder(trainer))
        self._find_files()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if self._first_step is not None and trainer.global_step > self._first_step:
            self._make_way(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if isinstance(options := checkpoint.get(pl_module.CHECKPOINT_HYPER_PARAMS_KEY), dict):
            checkpoint[pl_module.CHECKPOINT_HYPER_PARAMS_KEY] = drop_hidden(redact(options))[0]
        if isinstance(options := checkpoint.get(LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY), dict):
            checkpoint[LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY] = redact(options)

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        # Lightning asks before `setup`, and would look in the logger's folder.
        return {str(newest_checkpoint(self._folder(trainer), Path(trainer.default_root_dir)))}

    def _folder(self, trainer: Trainer) -> Path:
        return Path(self._given_dirpath or Path(trainer.default_root_dir, "checkpoints"))

    def _find_files(self) -> None:
        best, last = (Path(self.dirpath or "", f"{name}.ckpt") for name in ("best", "last"))
        self.best_model_path = str(best) if self.dirpath and best.exists() else ""
        self.last_model_path = str(last) if self.dirpath and last.exists() else ""

    def _continues_run(self, trainer: Trainer) -> bool:
        return is_runs_own(trainer.ckpt_path, self._folder(trainer), Path(trainer.default_root_dir))

    def _make_way(self, trainer: Any) -> None:
        """The first callback to get here keeps the files of both, before either is replaced."""
        first_step, callbacks = self._first_step, _run_checkpoints(trainer, self._folder(trainer))
        for callback in callbacks:
            callback._first_step = None
        is_same_trainer = first_step and not trainer.ckpt_path
        if first_step is None or is_same_trainer or not trainer.is_global_zero or trainer.fast_dev_run:
            return
        folder, root, goes_back = self._folder(trainer), Path(trainer.default_root_dir), self._continues_run(trainer)
        newest = newest_checkpoint(folder, root)
        if goes_back and (not newest.exists() or (saved_step(newest) or 0) <= first_step):
            return
        names = [name for name in ("last", "best") if any(callback._name == name for callback in callbacks)]
        # Left in place, these would outrank the checkpoints to come.
        for path in requeue_checkpoints(root):
            if not goes_back or (saved_step(path) or 0) > first_step:
                folder.mkdir(parents=True, exist_ok=True)
                keep_copy(moved := Path(shutil.move(path, folder / "requeue.ckpt")))
                moved.unlink()
        if paths := [path for name in names if (path := folder / f"{name}.ckpt").exists()]:
            cause = f"The run goes back to {Path(trainer.ckpt_path).name}" if goes_back else "A new run starts"
            kept = " and ".join(keep_copy(path).name for path in paths)
            log.warning("%s. The checkpoints so far are kept as %s.", cause, kept)
        for path in () if goes_back else paths:
            path.unlink()
        for callback in callbacks:
            callback._find_files()

    def _save(self, trainer: Trainer) -> None:
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        require_finite(trainer)
        self._make_way(trainer)
        strategy, usual = trainer.strategy, trainer.strategy.checkpoint_io
        strategy.checkpoint_io = _WriteBeside() if type(usual) is TorchCheckpointIO else usual
        try:
            trainer.save_checkpoint(self._folder(trainer) / f"{self._name}.ckpt", weights_only=False)
        finally:
            strategy.checkpoint_io = usual
        for callback in _run_checkpoints(trainer, self._folder(trainer)):
            callback._find_files()
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.save()  # a resume continues from here, so the logs must reach this far
            logger.after_save_checkpoint(proxy(self))


class LastCheckpoint(_RunCheckpoint):
    """Keeps `checkpoints/last.ckpt` fresh: at intervals, after each epoch and on SIGTERM.

    Args:
        every_n_steps: The interval, in optimizer steps.
        dirpath: The folder; by default `checkpoints` in the Trainer's `default_root_dir`.
    """

    _name = "last"

    def __init__(self, every_n_steps: int = 500, dirpath: str | Path | None = None) -> None:
        super().__init__(dirpath)
        self.every_n_steps = every_n_steps
        self._step_before_batch = 0

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self._step_before_batch = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        super().on_train_batch_end(trainer)
        # True only right after an optimizer step, never within an accumulation window.
        if trainer.global_step // self.every_n_steps > self._step_before_batch // self.every_n_steps:
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # It puts the averaged weights in place only now.
        if any(isinstance(callback, StochasticWeightAveraging) for callback in getattr(trainer, "callbacks", ())):
            self._save(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # All ranks raise this at the same step. Before the first, there is nothing to save.
        has_trained = trainer.state.fn == "fit" and trainer.global_step > 0 and not trainer.sanity_checking
        if isinstance(exception, SIGTERMException) and has_trained and self._first_step is None:
            self._save(trainer)


class BestCheckpoint(_RunCheckpoint):
    """Keeps `checkpoints/best.ckpt`, by the validation score that the model's `monitor` names, if it has one.

    Args:
        dirpath: The folder; by default `checkpoints` in the Trainer's `default_root_dir`.
    """

    _name = "best"

    def __init__(self, dirpath: str | Path | None = None) -> None:
        super().__init__(dirpath)
        self.best_score: float | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_same_run = self._continues_run(trainer) or (trainer.global_step > 0 and not trainer.ckpt_path)
        if trainer.strategy.broadcast(not is_same_run or not self.best_model_path):
            self.best_score = None  # the score came with a checkpoint, but its best.ckpt is not here

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        name, mode = getattr(pl_module, "monitor", (None, None))
        if trainer.state.fn != "fit" or trainer.sanity_checking or name not in trainer.callback_metrics:
            return
        score: float = trainer.strategy.broadcast(trainer.callback_metrics[name].item())
        best = self.best_score
        if math.isfinite(score) and (best is None or (score < best if mode == "min" else score > best)):
            self.best_score, self.best_model_score = score, torch.tensor(score)
            self._save(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_score = state_dict["best_score"]
        self.best_model_score = None if self.best_score is None else torch.tensor(self.best_score)


def _run_checkpoints(trainer: Trainer, folder: Path) -> list[_RunCheckpoint]:
    ours = (callback for callback in trainer.checkpoint_callbacks if isinstance(callback, _RunCheckpoint))
    return [callback for callback in ours if callback._folder(trainer) == folder]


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
