"""Folders that only their owner can enter."""

import errno
import os
from pathlib import Path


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
