"""Noticing that a local file has changed."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path


def stamp_of(status: os.stat_result) -> tuple[int, int, int]:
    """A file's size, modification time and change time. `cp -p` and `rsync` can keep all but the last."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class FileWatch:
    """Remembers the stamps of some files."""

    def __init__(self, paths: Iterable[str | Path]) -> None:
        self.stamps = {path: _stamp(path) for path in (Path(path).absolute() for path in paths)}

    def warn_of_changes(self) -> None:
        """Warns if any is no longer as it was."""
        if changed := [path for path, stamp in self.stamps.items() if _stamp(path) != stamp]:
            others = f", as have {len(changed) - 1} other file(s)" if changed[1:] else ""
            warnings.warn(
                f"{changed[0]} has changed since the data was opened{others}. "
                "Call prepare_data() and setup() again, and make a new loader, to read the new contents.",
                stacklevel=3,
            )


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        return stamp_of(path.stat())
    except OSError:
        return None


def file_stamp(path: Path) -> tuple[str, int, int, int]:
    """A file's real path, size, modification time and change time."""
    try:
        status = path.stat()
    except FileNotFoundError:
        raise FileNotFoundError(
            f"There is no file {path.absolute()}. Check the option that names it or its folder."
        ) from None
    return os.path.realpath(path), *stamp_of(status)
