"""A run's checkpoint files: those in its `checkpoints` folder, and those that Lightning saves when SLURM requeues."""

import pickletools
import zipfile
from contextlib import suppress
from pathlib import Path


def saved_step(path: Path) -> int | None:
    """A checkpoint's number of optimizer steps, or None if the file is no whole checkpoint. Nothing is unpickled."""
    with suppress(OSError, ValueError, StopIteration, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        contents = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        values = (value for code, value, _ in pickletools.genops(contents) if "PUT" not in code.name)
        if b"state_dict" in contents:
            return next((value for value in values if isinstance(value, int)), 0) if "global_step" in values else 0
    return None


def requeue_checkpoints(root: Path) -> list[Path]:
    """Those that SLURM's signal has left in a Trainer's `default_root_dir`."""
    return sorted(root.glob("hpc_ckpt_[0-9]*.ckpt"))


def newest_checkpoint(folder: Path, root: Path) -> Path:
    """`last.ckpt`, which may be absent, unless the run had come further when it was requeued."""
    last = folder / "last.ckpt"
    steps = {path: step for path in (last, *requeue_checkpoints(root)) if (step := saved_step(path)) is not None}
    return max(steps, key=steps.__getitem__, default=last)


def is_runs_own(checkpoint: str | Path | None, folder: Path, root: Path) -> bool:
    """Whether training from this checkpoint continues that run, and is no new one or branch of another."""
    if checkpoint is None:
        return False
    path = Path(checkpoint).resolve()
    return path.parent == folder.resolve() or path in requeue_checkpoints(root.resolve())
