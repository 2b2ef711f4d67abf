"""Finds a split's files, local or behind an fsspec URL, from globs, names and file lists."""

import glob
import posixpath
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from fsspec.utils import infer_compression

from batchwell.datamodules.formats.text import read_lines
from batchwell.datamodules.youtube8m.ranges import REQUESTS_IN_FLIGHT, Storage, is_url

PICKLE_SUFFIXES = (".pkl", ".pickle")
SHARD_SUFFIXES = (".tfrecord", ".tfrecords", ".tfrec", *PICKLE_SUFFIXES)
LIST_SUFFIXES = (".list", ".lst", ".txt")

_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "Last-Modified", "last_modified", "updated")


class Shard(NamedTuple):
    """A data file, with a `version` that changes when its contents do."""

    location: str
    size: int
    version: str

    @property
    def compressed(self) -> bool:
        return infer_compression(self.location) is not None

    @property
    def is_pickle(self) -> bool:
        return _stem_and_suffix(self.location)[1] in PICKLE_SUFFIXES


def locate(root: str, name: str | Path) -> str:
    """The full path or URL of a name that may be relative to `root`."""
    name = str(name) if is_url(str(name)) else str(Path(name).expanduser())
    location = name if is_url(name) else posixpath.join(root, name)
    return location if is_url(location) else str(Path(location).absolute())


def find_shards(storage: Storage, root: str, entries: Sequence[str]) -> list[Shard]:
    """The shards that the entries name, in their order.

    Args:
        storage: Reaches the files.
        root: The folder that relative entries, and relative lines of file lists, start from.
        entries: Each is a file, a file list (`.list`, `.lst` or `.txt`), a folder or a glob. The last two give their
            files in the order of their names, and only those with a shard's extension.
    """
    shards = []
    for entry in entries:
        location = locate(root, entry)
        info = storage.info(location) if "*" not in entry else None
        if info is None:
            shards += _matches(storage, locate(glob.escape(root), entry), location)
        elif info["type"] == "directory":
            shards += _matches(storage, posixpath.join(glob.escape(location), "*"), location)
        elif _stem_and_suffix(location)[1] in LIST_SUFFIXES:
            shards += _listed(storage, root, _shard(location, info))
        else:
            shards.append(_shard(location, info))
    if twice := _first_repeat((shard.location, shard.location) for shard in shards):
        raise ValueError(f"{twice[0]} is named twice in one split, which would repeat its videos. Name it once.")
    return shards


def _matches(storage: Storage, pattern: str, shown: str) -> list[Shard]:
    found = dict(sorted(storage.glob(pattern).items()))
    shards = [_shard(name, info) for name, info in found.items() if _stem_and_suffix(name)[1] in SHARD_SUFFIXES]
    if not shards:
        others = f" ({posixpath.basename(next(iter(found)))} has another extension)" if found else ""
        raise FileNotFoundError(f"No .tfrecord or .pkl shard matches {shown}{others}.")
    if twice := _first_repeat((_stem_and_suffix(shard.location)[0], shard.location) for shard in shards):
        raise ValueError(
            f"{twice[0]} and {twice[1]} look like one shard in two formats, which would repeat its videos. "
            "End the glob with the extension that you want."
        )
    return shards


def _listed(storage: Storage, root: str, file_list: Shard) -> list[Shard]:
    with storage.local_copy(file_list.location, file_list.size) as path:
        lines = [(number, locate(root, line)) for number, line in read_lines(path)]
    if not lines:
        raise ValueError(f"The file list {file_list.location} is empty; expected one shard per line.")
    with ThreadPoolExecutor(REQUESTS_IN_FLIGHT if is_url(lines[0][1]) else 1) as pool:
        infos = list(pool.map(storage.info, [location for _, location in lines]))
    shards = []
    for (number, location), info in zip(lines, infos, strict=True):
        if info is None or info["type"] != "file":
            raise FileNotFoundError(f"{file_list.location}, line {number}: there is no file {location}.")
        shards.append(_shard(location, info))
    return shards


def _shard(location: str, info: dict[str, Any] | None) -> Shard:
    if info is None or info["type"] == "directory":
        raise OSError(f"{location} is named like a shard, but is a folder or a broken link.")
    if info["size"] is None:
        raise OSError(f"The server gives no size for {location}, so it cannot be read by ranges. Download it first.")
    return Shard(location, int(info["size"]), next((str(info[key]) for key in _VERSION_KEYS if key in info), ""))


def _stem_and_suffix(location: str) -> tuple[str, str]:
    """Splits off the format's extension, beneath any compression's."""
    stem, suffix = posixpath.splitext(posixpath.splitext(location)[0] if infer_compression(location) else location)
    return stem, suffix.lower()


def _first_repeat(keyed: Iterable[tuple[str, str]]) -> tuple[str, str] | None:
    seen: dict[str, str] = {}
    for key, value in keyed:
        if key in seen:
            return seen[key], value
        seen[key] = value
    return None
