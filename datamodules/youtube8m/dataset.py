"""Reads videos by random access, straight from the shards."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from batchwell import kernels
from batchwell.batch.containers import Batch, Ragged
from batchwell.batch.offsets import array_offsets
from batchwell.datamodules.loading.dataset import BatchDataset, Indices
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.loading.keys import Keys
from batchwell.datamodules.storage.files import is_url
from batchwell.datamodules.youtube8m.catalog import Catalog
from batchwell.datamodules.youtube8m.split_index import SplitIndex

_MOST_THREADS = 4  # each holds a batch
_BYTES_PER_READ = 20 << 20  # small batches are read several at a time, up to this


class VideoDataset(BatchDataset):
    """One split, as stored: each feature (frames, or float32 means), `labels` as class numbers, and `id`.

    Every read verifies the record's checksums.

    Args:
        index: The split's built index.
        catalog: Its catalog, which need be built only for `example_classes`.
        videos: Each example's video, in ascending order.
        num_classes: What stored labels must stay below, or None to leave the labels out.
        class_ids: The classes to keep, which are then numbered by their place here.
    """

    def __init__(
        self,
        index: SplitIndex,
        catalog: Catalog,
        videos: Indices,
        *,
        num_classes: int | None,
        class_ids: Sequence[int] | None,
    ) -> None:
        self.index, self.catalog, self.videos = index, catalog, videos
        self.num_classes, self.class_ids = num_classes, class_ids
        # Lightning and torchrun set torch's threads to a rank's share of the cores.
        num_threads = min(torch.get_num_threads(), _MOST_THREADS)
        is_mostly_python = not kernels.enabled and index.kind.level == "video"  # threads would only pass the GIL around
        self.read_ahead = 2 if index.remote else 0 if is_mostly_python else num_threads
        self.read_together = 0 if index.remote else _BYTES_PER_READ // index.mean_record_bytes
        locations = (shard.shard.location for shard in index.shards)
        self.watched_files = [Path(location) for location in locations if not is_url(location)]

    def __len__(self) -> int:
        return len(self.videos)

    @cached_property
    def fingerprint(self) -> str:
        is_whole = len(self) == len(self.index) and self.class_ids is None
        return self.index.fingerprint + ("" if is_whole else digest(self.videos, np.array(self.class_ids or ())))

    @property
    def example_keys(self) -> Keys:
        return self.index.example_keys()[self.videos]

    def read(self, indices: Indices) -> Batch:
        videos = self.videos[indices]
        batch = self.index.read(videos, self.catalog.max_frames)
        if self.num_classes is None:
            del batch["labels"]
            return batch
        classes, offsets = batch["labels"].values.numpy(), batch["labels"].offsets[0].numpy()
        places = self.class_places(classes, videos.repeat(np.diff(offsets)))
        return batch if self.class_ids is None else batch | {"labels": kept_classes(places, offsets)}

    def example_classes(self) -> tuple[Indices, Indices]:
        """The labels of all examples, from the catalog: each one's class, and its example."""
        classes, owners = self.catalog.numbers("labels")
        examples = np.full(len(self.index), -1)
        examples[self.videos] = np.arange(len(self))
        places = self.class_places(classes, owners)
        kept = (places >= 0) & (examples[owners] >= 0)
        return places[kept], examples[owners[kept]]

    def class_places(self, classes: Indices, videos: Indices) -> Indices:
        """Checks some stored classes, each of one of `videos`, and gives their places in a batch, or -1 for none."""
        assert self.num_classes is not None
        if len(wrong := np.flatnonzero((classes < 0) | (classes >= self.num_classes))):
            raise ValueError(
                f"{self.index.place(videos[wrong[0]])}: label {classes[wrong[0]]} is outside 0 to "
                f"{self.num_classes - 1}. Set num_classes to the number of classes in the data."
            )
        if self.class_ids is None:
            return classes
        table = np.full(self.num_classes, -1)
        table[self.class_ids] = np.arange(len(self.class_ids))
        return table[classes]


def kept_classes(places: Indices, offsets: Indices) -> Ragged:
    """Each example's classes, without those at the place -1."""
    return Ragged(torch.from_numpy(places[places >= 0]), (torch.from_numpy(array_offsets(places >= 0)[offsets]),))
