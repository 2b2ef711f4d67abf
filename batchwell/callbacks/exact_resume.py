"""Making a model's own randomness survive a resume."""

import hashlib
import os
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer


class ExactResume(Callback):
    """Reseeds torch before every step, from the seed, the split, the epoch, the step and the rank.

    A checkpoint holds no generator state, so without this, dropout and sampling take another course
    after a resume. It changes torch's global generators, and leaves NumPy's and Python's alone.

    Args:
        seed: By default the datamodule's `seed`, else that of `seed_everything`, else 0.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._reseed(trainer, f"train/{trainer.current_epoch}/{batch_idx}")

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._reseed(trainer, f"val/{dataloader_idx}/{batch_idx}")

    def _reseed(self, trainer: Trainer, step: str) -> None:
        candidates = (self.seed, getattr(getattr(trainer, "datamodule", None), "seed", None))
        base = next((seed for seed in candidates if seed is not None), os.environ.get("PL_GLOBAL_SEED", 0))
        seed = int.from_bytes(hashlib.blake2b(f"{base}/{step}/{trainer.global_rank}".encode(), digest_size=7).digest())
        device = trainer.strategy.root_device
        # torch.manual_seed visits every kind of device, which costs as much as a small model's forward pass.
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
