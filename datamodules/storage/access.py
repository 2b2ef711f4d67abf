"""Who may read a cache entry: nobody who cannot read all the files that it came from, its origins."""

import json
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from batchwell.saving.private_folders import is_own

Origins = Mapping[str, Sequence[str]]  # the names of files, by their real folder

_ORIGINS = ".origins.json"
_ENTRY_NAME = re.compile(r"[0-9a-f]{20}(\.partial|\.parts)?")
_ANY_GROUP = -1


class Readers(NamedTuple):
    """The widest mode that a folder may have, and the group that it must then belong to."""

    mode: int
    group: int = _ANY_GROUP


_OWNER, _EVERYONE = Readers(0o700), Readers(0o755)


def open_like_origins(entry: Path, files: Iterable[str | Path], *, usual_mode: int) -> None:
    """Opens a new, private entry as far as its origins and the `usual_mode` of a new file allow."""
    origins = _by_folder(files)
    readers = _readers_of(origins)
    if readers.group != _ANY_GROUP and _has_acl(entry):  # the group's bits would also let in those that it names
        readers = _OWNER
    if readers != _OWNER:
        (entry / _ORIGINS).write_text(json.dumps(origins), encoding="utf-8")
    # The entry stays private if its group cannot be set. Some file systems have no modes at all.
    with suppress(OSError):
        for path in (*entry.rglob("*"), entry):
            status = path.lstat()
            is_folder = stat.S_ISDIR(status.st_mode)
            if is_folder or (stat.S_ISREG(status.st_mode) and status.st_nlink == 1):  # a link's mode is its source's
                if readers.group != _ANY_GROUP:
                    os.chown(path, -1, readers.group)
                mode = usual_mode | (usual_mode & 0o444) >> 2 if is_folder else status.st_mode
                path.chmod(mode & readers.mode)
    _review_entries(entry.parent.absolute(), readers)


def follow_origins(entries: Iterable[Path], *, files_too: bool) -> None:
    """Closes this user's entries as far as their origins' folders, or the files too, have been closed since."""

    @cache  # thousands of entries may come from one folder
    def readers_of_folders(*folders: str) -> Readers:
        return _readers_of(dict.fromkeys(folders, ()))

    for entry in entries:
        with suppress(OSError):
            if (status := entry.stat()).st_mode & 0o077 and is_own(entry):
                origins = _recorded_origins(entry)
                readers = _readers_of(origins) if files_too else readers_of_folders(*origins)
                allowed = readers.mode if readers.group in (_ANY_GROUP, status.st_gid) else _OWNER.mode
                if status.st_mode & 0o077 & ~allowed:
                    entry.chmod(status.st_mode & allowed)


@cache
def _review_entries(parent: Path, newest: Readers) -> None:
    """Covers the entries that are no longer used. A process repeats this only for a new entry with other readers."""
    with suppress(OSError):
        follow_origins((entry for entry in parent.iterdir() if _ENTRY_NAME.fullmatch(entry.name)), files_too=True)


def _recorded_origins(entry: Path) -> Origins:
    try:
        return dict(json.loads((entry / _ORIGINS).read_bytes()))
    except (OSError, ValueError):  # versions up to 0.2 recorded none, and left every entry open
        return {}


def _by_folder(files: Iterable[str | Path]) -> Origins:
    origins, real_folder = defaultdict(list), cache(os.path.realpath)
    for file in files:
        folder, name = os.path.split(os.path.realpath(file) if os.path.islink(file) else file)  # noqa: PTH114
        origins[real_folder(folder)].append(name)
    return origins


def _readers_of(origins: Origins) -> Readers:
    readers = _EVERYONE if origins else _OWNER
    for path, for_group, for_others in _needed_bits(origins):
        try:
            status = path.stat()
        except OSError:
            return _OWNER
        if not status.st_mode & for_group or _has_acl(path):
            return _OWNER
        if not status.st_mode & for_others:
            if readers.group not in (_ANY_GROUP, status.st_gid):
                return _OWNER
            readers = Readers(0o750, status.st_gid)
    return readers


def _needed_bits(origins: Origins) -> Iterator[tuple[Path, int, int]]:
    """What a reader must pass: each folder on the way, and then each file."""
    for folder in {each for last in map(Path, origins) for each in (last, *last.parents)}:
        yield folder, stat.S_IXGRP, stat.S_IXOTH
    for folder_name, names in origins.items():
        for name in names:
            yield Path(folder_name, name), stat.S_IRGRP, stat.S_IROTH


def _has_acl(path: Path) -> bool:
    """With an access control list, a mode no longer tells who may read."""
    try:
        return hasattr(os, "getxattr") and bool(os.getxattr(path, "system.posix_acl_access"))
    except OSError:
        return False
