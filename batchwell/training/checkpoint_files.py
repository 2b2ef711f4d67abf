"""Finding and reading a run's checkpoint files."""

import pickle
import pickletools
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule


class CheckpointFiles:
    """A run's checkpoints: its own two, and those that Lightning saves when SLURM requeues a job.

    Args:
        root: The Trainer's `default_root_dir`.
        folder: Where `last.ckpt` and `best.ckpt` are; by default `checkpoints` in `root`.
    """

    def __init__(self, root: str | Path, folder: str | Path | None = None) -> None:
        self.root = Path(root)
        self.folder = Path(folder or self.root / "checkpoints")
        self.last, self.best = self.folder / "last.ckpt", self.folder / "best.ckpt"

    def requeued(self) -> list[Path]:
        """Those that SLURM's signal has left."""
        return sorted(self.root.glob("hpc_ckpt_[0-9]*.ckpt"))

    def newest(self) -> Path:
        """`last.ckpt`, which may be absent, unless the run had come further when it was requeued."""
        steps = {path: step for path in (self.last, *self.requeued()) if (step := saved_step(path)) is not None}
        return max(steps, key=steps.__getitem__, default=self.last)

    def includes(self, checkpoint: str | Path | None) -> bool:
        """Whether training from this checkpoint continues this run, and is no new one or branch of another."""
        if checkpoint is None:
            return False
        path = Path(checkpoint).resolve()
        return path.parent == self.folder.resolve() or path in CheckpointFiles(self.root.resolve()).requeued()


def read_checkpoint(path: Path, advice: str) -> Any:
    """A checkpoint's contents, on the CPU. It runs none of the file's code, and an error ends with `advice`."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is no checkpoint that loads with weights_only. {advice}") from error


def load_weights(model: LightningModule, checkpoint: dict[str, Any]) -> None:
    """Builds the model's layers and fills them. The caller's random numbers stay as they were."""
    with torch.random.fork_rng(devices=[]):
        model.on_load_checkpoint(checkpoint)
    model.load_state_dict(checkpoint["state_dict"])


def saved_step(path: Path) -> int | None:
    """A checkpoint's number of optimizer steps, or None if the file is no whole checkpoint. Nothing is unpickled."""
    with suppress(OSError, ValueError, StopIteration, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        contents = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        if b"state_dict" not in contents:
            return None
        values = (value for code, value, _ in pickletools.genops(contents) if "PUT" not in code.name)
        if "global_step" not in values:  # the search stops just after that key
            return 0
        return next((value for value in values if isinstance(value, int)), 0)
    return None
