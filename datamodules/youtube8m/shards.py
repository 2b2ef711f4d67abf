"""Finds a split's files, local or behind an fsspec URL, from globs, names and file lists."""

import glob
import posixpath
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from fsspec.utils import infer_compression

from batchwell.datamodules.formats.text import read_lines
from batchwell.datamodules.storage.files import REQUESTS_IN_FLIGHT, Files, is_url
from batchwell.saving.redaction import redact

PICKLE_SUFFIXES = (".pkl", ".pickle")
SHARD_SUFFIXES = (".tfrecord", ".tfrecords", ".tfrec", *PICKLE_SUFFIXES)
LIST_SUFFIXES = (".list", ".lst", ".txt")

_NUMBERED_PART = re.compile(r"-\d+-of-\d+$")  # as TensorFlow's writers name shards
_CODED_NAME = re.compile(r"(?:train|validate|test)?([\w-]{2})\.tfrecord$")
_CODES_TO_EXPECT_A_PAIR = 300  # among so many of 4,096 codes, some would differ only by case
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
    location = name if is_url(name) or Path(name).is_absolute() else posixpath.join(root, name)
    return location if is_url(location) else str(Path(location).absolute())


def find_shards(storage: Files, root: str, entries: Sequence[str]) -> list[Shard]:
    """The shards that the entries name, in their order.

    Args:
        storage: Reaches the files.
        root: The folder that relative entries, and relative lines of file lists, start from.
        entries: Each is a file, a file list (`.list`, `.lst` or `.txt`), a folder or a glob. The last two give their
            files in the order of their names, and only those named like a shard. A glob that matches no shard but
            folders gives the shards in those. An entry that starts with `!` takes shards out of the earlier ones.
    """
    shards: list[Shard] = []
    for entry in entries:
        if entry.startswith("!"):
            excluded = {shard.location for shard in find_shards(storage, root, [entry[1:]])}
            if excluded.isdisjoint(shard.location for shard in shards):
                raise ValueError(
                    f"{redact(entry)} excludes none of the shards before it. Put it after those, or correct it."
                )
            shards = [shard for shard in shards if shard.location not in excluded]
            continue
        location = storage.credentials.strip(locate(root, entry))
        info = storage.info(location) if "*" not in entry else None
        if info is None:
            shards += _matches(storage, locate(glob.escape(root), entry), location)
        elif info["type"] == "directory":
            shards += _matches(storage, posixpath.join(glob.escape(location), "*"), location, descends=False)
        elif _stem_and_suffix(location)[1] in LIST_SUFFIXES:
            shards += _listed(storage, root, _shard(location, info))
        else:
            shards.append(_shard(location, info))
    if twice := _first_repeat((shard.location, shard.location) for shard in shards):
        raise ValueError(f"{twice[0]} is named twice in one split, which would repeat its videos. Name it once.")
    if not shards:
        raise ValueError(f"The entries {redact(list(entries))} exclude every shard.")
    return shards


def lost_files_to_case(locations: Sequence[str]) -> bool:
    """Whether files that are named by two-character codes look like what a case-insensitive disk keeps of them."""
    codes = {match[1] for location in locations if (match := _CODED_NAME.match(PurePath(location).name))}
    return len({code.lower() for code in codes}) == len(codes) >= _CODES_TO_EXPECT_A_PAIR


def _matches(storage: Files, pattern: str, shown: str, *, descends: bool = True) -> list[Shard]:
    found = dict(sorted(storage.glob(pattern).items()))
    for name in found:
        _refuse_added_chain(name, pattern, f"The listing of {shown}")
    shards = [_shard(name, info) for name, info in found.items() if _stem_and_suffix(name)[1] in SHARD_SUFFIXES]
    folders = [name for name, info in found.items() if info and info["type"] == "directory"]
    for folder in folders if descends and not shards else ():
        with suppress(FileNotFoundError):
            shards += _matches(storage, posixpath.join(glob.escape(folder), "*"), folder, descends=False)
    if not shards:
        example = PurePath(next(iter(folders or found), "")).name
        others = f" ({example} {'is a folder' if folders else 'has another extension'})" if found else ""
        raise FileNotFoundError(f"No .tfrecord or .pkl shard matches {shown}{others}.")
    if twice := _first_repeat((_stem_and_suffix(shard.location)[0], shard.location) for shard in shards):
        raise ValueError(
            f"{twice[0]} and {twice[1]} look like one shard in two formats, which would repeat its videos. "
            "End the glob with the extension that you want."
        )
    return shards


def _listed(storage: Files, root: str, file_list: Shard) -> list[Shard]:
    with storage.local_copy(file_list.location, file_list.size) as path:
        lines = [(number, storage.credentials.strip(locate(root, line))) for number, line in read_lines(path)]
    for number, location in lines:
        _refuse_added_chain(
            location, root if location.startswith(root) else "", f"{file_list.location}, line {number},"
        )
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


def _refuse_added_chain(location: str, given: str, source: str) -> None:
    """A chain such as `simplecache::URL` sets up file systems that write to disk, which is not for data to decide."""
    if is_url(location) and location.count("::") > given.count("::"):
        raise ValueError(f"{source} names the chained URL {location}. Only the options may have '::' in a URL.")


def _shard(location: str, info: dict[str, Any] | None) -> Shard:
    if info is None or info["type"] == "directory":
        raise OSError(f"{location} is named like a shard, but is a folder or a broken link.")
    if info["size"] is None:
        raise OSError(f"The server gives no size for {location}, so it cannot be read by ranges. Download it first.")
    version = next((str(info[key]) for key in _VERSION_KEYS if key in info), "")
    if "created" in info:  # a local file's change time, which `cp -p` cannot preserve
        version += f" {info['created']}"
    return Shard(location, int(info["size"]), version)


def _stem_and_suffix(location: str) -> tuple[str, str]:
    """Splits off the format's extension, beneath any compression's."""
    name = posixpath.splitext(location)[0] if infer_compression(location) else location
    stem, suffix = (name, SHARD_SUFFIXES[0]) if _NUMBERED_PART.search(name) else posixpath.splitext(name)
    return stem, suffix.lower()


def _first_repeat(keyed: Iterable[tuple[str, str]]) -> tuple[str, str] | None:
    seen: dict[str, str] = {}
    for key, value in keyed:
        if key in seen:
            return seen[key], value
        seen[key] = value
    return None
