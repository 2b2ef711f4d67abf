"""Reads YouTube-8M videos by random access, straight from the shards."""

from pathlib import Path

import numpy as np
import torch

from batchwell.batch import Batch, Ragged
from batchwell.datamodules.loading.dataset import BatchDataset, Indices
from batchwell.datamodules.loading.keys import Keys
from batchwell.datamodules.youtube8m.ranges import is_url
from batchwell.datamodules.youtube8m.split_index import SplitIndex

_MOST_THREADS = 4  # each holds a batch
_BYTES_PER_READ = 32 << 20  # small batches are read several at a time, up to this


class VideoDataset(BatchDataset):
    """One split, as stored: `rgb` and `audio` (uint8 frames, or float32 means), `labels` as class numbers, and `id`.

    Every read verifies the record's checksums.

    Args:
        index: The split's built index.
        num_classes: What labels must stay below, or None to leave the labels out.
        frame_limit: Longer videos are cut to this many frames.
    """

    def __init__(self, index: SplitIndex, *, num_classes: int | None, frame_limit: int) -> None:
        self.index = index
        self.num_classes = num_classes
        self.frame_limit = frame_limit
        # Lightning and torchrun set torch's threads to a rank's share of the cores.
        self.read_ahead = 2 if index.remote else min(torch.get_num_threads(), _MOST_THREADS)
        self.read_together = 0 if index.remote else _BYTES_PER_READ // index.mean_record_bytes
        locations = (shard.shard.location for shard in index.shards)
        self.watched_files = [Path(location) for location in locations if not is_url(location)]

    def __len__(self) -> int:
        return len(self.index)

    @property
    def fingerprint(self) -> str:
        return self.index.fingerprint

    @property
    def example_keys(self) -> Keys:
        return self.index.example_keys()

    def read(self, indices: Indices) -> Batch:
        batch = self.index.read(indices, self.frame_limit)
        if self.num_classes is None:
            del batch["labels"]
        else:
            self._check_labels(indices, batch["labels"], self.num_classes)
        return batch

    def _check_labels(self, indices: Indices, labels: Ragged, num_classes: int) -> None:
        classes = labels.values.numpy()
        if len(wrong := np.flatnonzero((classes < 0) | (classes >= num_classes))):
            video = indices[labels.offsets[0].numpy().searchsorted(wrong[0], "right") - 1]
            raise ValueError(
                f"{self.index.place(video)}: label {classes[wrong[0]]} is outside 0 to {num_classes - 1}. "
                "Set num_classes: the 2017 release has 4716, later ones 3862."
            )
