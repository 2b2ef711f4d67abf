"""The cache of derived files. An entry is whole or absent, and is named after all that went into it."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from batchwell.plain import without_numpy

_MANIFEST = "manifest.json"


class CacheEntry:
    """A folder of files derived from some sources.

    Its name holds a digest of the format version, the options and each source's path, size and
    modification time. So a change to any of them leads to a new entry, and one in use never changes.

    Args:
        cache_dir: The root of the cache.
        kind: What the entry holds; the name of its parent folder.
        version: The format version of its files.
        sources: The local files that it is derived from.
        options: Anything else that decides its contents, as JSON values.
    """

    def __init__(
        self, cache_dir: str | Path, kind: str, *, version: int, sources: Iterable[str | Path] = (), options: Any = None
    ) -> None:
        self._recipe = {
            "version": version,
            "options": without_numpy(options),
            "sources": [file_stamp(Path(path)) for path in sources],
        }
        self.folder = Path(cache_dir, kind) / digest(json.dumps(self._recipe, sort_keys=True).encode())

    def is_built(self) -> bool:
        """Whether every file is there at its full size, which a cleaner of scratch disks may have undone."""
        try:
            sizes = json.loads((self.folder / _MANIFEST).read_bytes())["sizes"]
            return all((self.folder / name).stat().st_size == size for name, size in sizes.items())
        except (OSError, ValueError):
            return False

    def build(self, write: Callable[[Path], object]) -> None:
        """Has `write` fill an empty folder, unless the entry exists. Other processes wait for the first."""
        if self.is_built():
            return
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder.with_suffix(".lock")):
            if self.is_built():
                return
            partial = self.folder.with_suffix(".partial")
            for leftover in (partial, self.folder):
                shutil.rmtree(leftover, ignore_errors=True)
            try:
                partial.mkdir()
                write(partial)
                sizes = {
                    path.relative_to(partial).as_posix(): path.stat().st_size
                    for path in partial.rglob("*")
                    if path.is_file()
                }
                (partial / _MANIFEST).write_text(json.dumps({**self._recipe, "sizes": sizes}), encoding="utf-8")
                partial.rename(self.folder)
            except OSError as error:
                error.add_note(f"This happened while filling the cache in {self.folder.parent}; cache_dir moves it.")
                raise
            finally:
                shutil.rmtree(partial, ignore_errors=True)

    def discard(self) -> None:
        """Has the next `build` start afresh, for an entry that something besides its sources has outdated."""
        (self.folder / _MANIFEST).unlink(missing_ok=True)

    def open(self) -> Path:
        """Returns the folder of the built entry."""
        if not self.is_built():
            raise FileNotFoundError(
                f"The cache has no entry {self.folder}. Call prepare_data() before setup(), on every node, "
                "and again whenever the data changes."
            )
        return self.folder


def digest(*parts: bytes | NDArray[Any]) -> str:
    """A short name for some contents."""
    return digest_stream(parts)


def digest_stream(parts: Iterable[bytes | NDArray[Any]]) -> str:
    """The same for contents that need not fit in memory."""
    hasher = hashlib.sha256()
    for part in parts:
        if getattr(part, "dtype", None) == np.dtype(object):  # its bytes are addresses
            part = repr(without_numpy(part)).encode()
        hasher.update(part if isinstance(part, bytes) else np.ascontiguousarray(part).data)
    return hasher.hexdigest()[:20]


def file_stamp(path: Path) -> tuple[str, int, int]:
    """A file's real path, size and modification time."""
    try:
        status = path.stat()
    except FileNotFoundError:
        raise FileNotFoundError(
            f"There is no file {path.absolute()}. Check the option that names it or its folder."
        ) from None
    return os.path.realpath(path), status.st_size, status.st_mtime_ns
