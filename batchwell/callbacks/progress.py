"""A progress bar that keeps out of the way of fast steps."""

import sys
import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar


class CalmProgressBar(TQDMProgressBar):
    """Redraws by the clock rather than at every step, and seldom when the output is a log file."""

    def __init__(self) -> None:
        super().__init__()
        self._interval_s = 0.1 if sys.stdout.isatty() else 10
        self._last_drawn = 0.0

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._is_due() or trainer.is_last_batch:
            super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def _is_due(self) -> bool:
        if (now := time.monotonic()) - self._last_drawn < self._interval_s:
            return False
        self._last_drawn = now
        return True
