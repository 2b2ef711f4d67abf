"""What one pass over a split's records tells about each video. Choosing and weighting examples needs it."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from batchwell.batch.offsets import Array, array_offsets
from batchwell.datamodules.storage.arrays import ArrayWriter, MappedArray
from batchwell.datamodules.storage.cache import CacheEntry
from batchwell.datamodules.youtube8m.columns import Feature
from batchwell.datamodules.youtube8m.split_index import SplitIndex

CATALOG_VERSION = 1

_BYTES_AT_ONCE = 32 << 20


class Catalog:
    """Each video's id, labels, number of frames up to `max_frames`, and any further `lists` of numbers."""

    def __init__(self, index: SplitIndex, max_frames: int, lists: Sequence[Feature] = ()) -> None:
        self.index, self.max_frames, self.lists = index, max_frames, lists
        options = [index.entry.folder.name, max_frames, [feature.key for feature in lists]]
        self.entry = CacheEntry(index.cache_dir, "youtube8m-catalogs", version=CATALOG_VERSION, options=options)
        self._arrays: dict[str, MappedArray] = {}

    def build(self) -> None:
        self.entry.build(self._write)

    @property
    def frame_counts(self) -> Array:
        return self._array("frames")

    def numbers(self, key: str) -> tuple[NDArray[Any], Array]:
        """All videos' values of a list end to end, and the video that each belongs to."""
        counts = self._array(f"{key}-counts")
        return self._array(key), np.arange(len(counts)).repeat(counts)

    def ids(self, videos: Array) -> list[str]:
        encoded, places = self._array("id").data, np.stack([self._id_starts[videos], self._id_starts[videos + 1]], 1)
        return [str(encoded[start:stop], "utf-8") for start, stop in places.tolist()]

    @cached_property
    def _id_starts(self) -> Array:
        return array_offsets(self._array("id-counts"))

    def _array(self, name: str) -> NDArray[Any]:
        if name not in self._arrays:
            self._arrays[name] = MappedArray(self.entry.open() / f"{name}.npy")
        return self._arrays[name].array

    def _write(self, folder: Path) -> None:
        writers: dict[str, ArrayWriter] = {}
        size, step = len(self.index), max(_BYTES_AT_ONCE // self.index.mean_record_bytes, 1)
        for start in tqdm(range(0, size, step), "Reading the labels", unit="batch", delay=1):
            batch = self.index.read(np.arange(start, min(start + step, size)), self.max_frames, self.lists)
            ids = [name.encode() for name in batch["id"]]
            arrays: dict[str, NDArray[Any]] = {
                "id": np.frombuffer(b"".join(ids), np.uint8),
                "id-counts": np.array([*map(len, ids)], np.int64),
            }
            for key in ("labels", *(feature.key for feature in self.lists)):
                arrays |= {key: batch[key].values.numpy(), f"{key}-counts": batch[key].lengths.numpy()}
            if self.index.layout.level == "frame":
                arrays["frames"] = batch[next(iter(self.index.layout.fields))].lengths.numpy()
            for name, array in arrays.items():
                writers.setdefault(name, ArrayWriter(folder / f"{name}.npy")).append(array)
