"""What the Trainer's loggers get besides scalars."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from batchwell.training.record import record_of


class SettingsLogger(Callback):
    """Gives every logger the facts of training as hyperparameters, beside the model's own."""

    def __init__(self) -> None:
        self._is_due = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_due = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if self._is_due:
            stage = record_of(pl_module)["stages"][-1]
            facts = {name: value for name, value in stage.items() if name not in ("steps", "model_options")}
            for logger in trainer.loggers:
                logger.log_hyperparams({"model_class": type(pl_module).__name__, "training": facts})
        self._is_due = False


def log_text(trainer: Trainer, tag: str, text: str) -> None:
    """Sends text to TensorBoard, as a block of code, which its Markdown leaves alone."""
    for writer in _tensorboard_writers(trainer):
        writer.add_text(tag, textwrap.indent(text, "    "), _step(trainer))


def log_picture(trainer: Trainer, path: Path) -> None:
    """Sends a saved picture to TensorBoard."""
    for writer in _tensorboard_writers(trainer):
        from PIL import Image

        with Image.open(path) as picture:
            pixels = np.array(picture.convert("RGB"))
        writer.add_image(f"pictures/{path.stem}", pixels, _step(trainer), dataformats="HWC")
        writer.flush()


def _step(trainer: Trainer) -> int:
    """That of the latest scalars, so that a resumed run, which discards later steps, keeps this."""
    return int(max(sum(stage["steps"] for stage in record_of(trainer.lightning_module)["stages"]) - 1, 0))


def _tensorboard_writers(trainer: Trainer) -> list[Any]:
    return [logger.experiment for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
