"""What a split keeps between batches: its local files open, or a window of its shards in memory."""

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell import kernels
from batchwell.batch.offsets import Array, array_offsets
from batchwell.datamodules.storage.files import Files, is_url


class OpenFiles:
    """Lets the kernel read local files. They stay open while the process uses under half of its limit on open files."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        encoded = [os.fsencode(path) + b"\0" for path in paths]
        self._joined, self._starts = b"".join(encoded), array_offsets([*map(len, encoded)])[:-1]
        self._descriptors = np.full(len(paths), -1, np.int32)
        weakref.finalize(self, _close, self._descriptors).atexit = False  # a reader's thread may outlast the script

    def __reduce__(self) -> tuple[type["OpenFiles"], tuple[Sequence[str]]]:
        return OpenFiles, (self.paths,)

    @staticmethod
    def is_supported() -> bool:
        return kernels.enabled and hasattr(os, "sysconf")  # on Windows, Python reads the bytes for the kernel

    def read_into(self, places: Array, targets: Any) -> bool:
        """Reads the records at `places`, rows of a file's number, an offset and a size."""
        ceiling = min(os.sysconf("SC_OPEN_MAX"), 1 << 20) // 2
        return kernels.compiled.read_records(self._joined, self._starts, self._descriptors, ceiling, places, targets)


class ShardWindow:
    """Reads whole shards, and keeps the last ones that were used.

    Args:
        storage: Reaches the files.
        files: Each shard's path or URL, and its size.
        size: The shards in a window. Two windows are kept, since the batches that are read ahead may span both.
    """

    def __init__(self, storage: Files, files: Sequence[tuple[str, int]], size: int) -> None:
        self.storage, self.files, self.size = storage, files, size
        self._held: dict[int, memoryview] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["ShardWindow"], tuple[Any, ...]]:
        return ShardWindow, (self.storage, self.files, self.size)

    def read(self, places: Array) -> list[memoryview]:
        """The records at `places`, rows of a file's number, an offset and a size."""
        needed = np.unique(places[:, 0]).tolist()
        with self._lock:
            shards = {number: self._held.pop(number) for number in needed if number in self._held}
            for oldest in list(self._held)[: max(len(self._held) + len(needed) - 2 * self.size, 0)]:
                del self._held[oldest]
            missing = [number for number in needed if number not in shards]
            ranges = [(self.files[number][0], 0, self.files[number][1]) for number in missing]
            contents = self.storage.read_many(ranges, remote=any(is_url(each[0]) for each in ranges))
            shards |= zip(missing, (memoryview(each) for each in contents), strict=True)
            self._held |= shards
        return [shards[number][offset : offset + size] for number, offset, size in places.tolist()]


def _close(descriptors: NDArray[np.int32]) -> None:
    for descriptor in descriptors[descriptors >= 0].tolist():
        os.close(descriptor)
