"""Writing files that are whole or absent, keeping folders private, and noticing files that change."""

import errno
import os
import shutil
import uuid
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path


@contextmanager
def write_whole(path: str | Path) -> Iterator[Path]:
    """Yields a temporary path beside `path`, and renames it to `path` if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The suffix stays last, since writers such as Pillow choose the format by it.
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def user_id() -> int:
    """The owner of the files that this process makes. On Windows it is 0, as for every file."""
    return os.geteuid() if hasattr(os, "geteuid") else 0


def is_own(path: Path) -> bool:
    """Whether a path exists and is this user's, as is any link that it goes by."""
    try:
        return path.lstat().st_uid == path.stat().st_uid == user_id()
    except OSError:
        return False


def make_private_folder(path: Path) -> None:
    """Makes a folder that only this user can enter, or closes it if it exists."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    if not is_own(path):
        raise PermissionError(errno.EACCES, "It belongs to another user", str(path))
    if (mode := path.stat().st_mode) & 0o077:
        path.chmod(mode & 0o700)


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


def keep_copy(path: Path) -> Path:
    """Copies a file that is about to be replaced to `NAME.previous`, or `NAME.previous-2` and so on."""
    names = (path.with_suffix(f".previous{f'-{number}' if number > 1 else ''}{path.suffix}") for number in count(1))
    kept = next(name for name in names if not name.exists())
    with write_whole(kept) as partial:
        shutil.copyfile(path, partial)
    return kept
