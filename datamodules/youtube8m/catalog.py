"""What one pass over a split's records tells about each video. Choosing and weighting examples needs it."""

from collections.abc import Iterator, Sequence

import numpy as np
from tqdm.auto import tqdm

from batchwell.batch.containers import Batch
from batchwell.datamodules.storage.cache import CacheEntry
from batchwell.datamodules.storage.table import Table, write_table
from batchwell.datamodules.youtube8m.columns import Feature
from batchwell.datamodules.youtube8m.split_index import SplitIndex

CATALOG_VERSION = 2

_BYTES_AT_ONCE = 32 << 20


class Catalog:
    """A table of each video's `id`, `labels`, `num_frames` up to `max_frames`, and any further `lists` of numbers."""

    def __init__(self, index: SplitIndex, max_frames: int, lists: Sequence[Feature] = ()) -> None:
        self.index, self.max_frames, self.lists = index, max_frames, lists
        options = [index.entry.name, max_frames, [feature.key for feature in lists]]
        self.entry = CacheEntry(
            index.cache_dir, "youtube8m-catalogs", version=CATALOG_VERSION, options=options, origins=index.origins
        )

    def build(self) -> None:
        self.entry.build(lambda folder: write_table(folder, self._batches()))

    def open(self) -> Table:
        return Table.open(self.entry.open())

    def _batches(self) -> Iterator[Batch]:
        size, step = len(self.index), max(_BYTES_AT_ONCE // self.index.mean_record_bytes, 1)
        for start in tqdm(range(0, size, step), "Reading the labels", unit="batch", delay=1):
            batch = self.index.read(np.arange(start, min(start + step, size)), self.max_frames, self.lists)
            columns = {key: batch[key] for key in ("id", "labels", *(feature.key for feature in self.lists))}
            if self.index.layout.level == "frame":
                columns["num_frames"] = self.index.layout.frame_counts(batch)
            yield columns
