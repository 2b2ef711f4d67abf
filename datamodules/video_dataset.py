"""Reads YouTube-8M videos by random access, straight from the shards."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import torch

from batchwell.batch import Batch, Ragged
from batchwell.buffers import recycled_empty
from batchwell.datamodules.formats.tfrecord import verified_payload
from batchwell.datamodules.formats.video_records import AUDIO_WIDTH, RGB_WIDTH, Video, parse_video
from batchwell.datamodules.loading.dataset import BatchDataset, Indices
from batchwell.datamodules.storage.ranges import Range
from batchwell.datamodules.storage.split_index import SplitIndex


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
        self.level = index.kind.level
        self.read_ahead = 2 if self.level == "frame" or index.remote else 0

    def __len__(self) -> int:
        return len(self.index)

    @property
    def fingerprint(self) -> str:
        return self.index.fingerprint

    def read(self, indices: Indices) -> Batch:
        ranges = self.index.ranges(indices)
        frame_level = self.level == "frame"
        # A record's size bounds its frames, so each video can go to its place while it is still in the CPU's cache.
        most_frames = (min(size // (RGB_WIDTH + AUDIO_WIDTH), self.frame_limit) for _, _, size in ranges)
        rows, dtype = (sum(most_frames), torch.uint8) if frame_level else (len(ranges), torch.float32)
        rgb, audio = (recycled_empty((rows, width), dtype).numpy() for width in (RGB_WIDTH, AUDIO_WIDTH))

        ids, labels, ends = [], [], [0]
        for row, video in enumerate(self._videos(indices, ranges)):
            ids.append(video.id)
            labels.append(video.labels)
            if frame_level:
                length = min(len(video.rgb), self.frame_limit)
                rgb[ends[row] : ends[row] + length] = video.rgb[:length]
                audio[ends[row] : ends[row] + length] = video.audio[:length]
                ends.append(ends[row] + length)
            else:
                rgb[row], audio[row] = video.rgb, video.audio

        batch: Batch = {}
        for name, values in {"rgb": rgb, "audio": audio}.items():
            batch[name] = _ragged(values[: ends[-1]], ends) if frame_level else torch.from_numpy(values)
        if self.num_classes is not None:
            batch["labels"] = self._checked_labels(indices, labels, self.num_classes)
        return batch | {"id": ids}

    def _videos(self, indices: Indices, ranges: list[Range]) -> Iterator[Video]:
        stored = self.index.storage.read_many(ranges, remote=self.index.remote)
        for row, record in enumerate(stored):
            try:
                video = parse_video(verified_payload(record, ranges[row][2]))
                if video.level != self.level:
                    raise ValueError(f"mixed levels: this record is {video.level}-level, the others {self.level}-level")
            except ValueError as fault:
                raise ValueError(
                    f"{self.index.place(indices[row])}: {fault}. Fetch the file again, or have skip_corrupt=True "
                    "leave bad records out while indexing."
                ) from None
            yield video

    def _checked_labels(self, indices: Indices, labels: list[Sequence[int]], num_classes: int) -> Ragged:
        classes = np.fromiter(chain.from_iterable(labels), np.int64)
        ends = np.cumsum([0, *map(len, labels)])
        if len(wrong := np.flatnonzero((classes < 0) | (classes >= num_classes))):
            raise ValueError(
                f"{self.index.place(indices[ends.searchsorted(wrong[0], 'right') - 1])}: label {classes[wrong[0]]} is "
                f"outside 0 to {num_classes - 1}. Set num_classes: the 2017 release has 4716, later ones 3862."
            )
        return _ragged(classes, ends)


def _ragged(values: np.ndarray, ends: Iterable[int]) -> Ragged:
    return Ragged(torch.from_numpy(values), (torch.from_numpy(np.array(ends, np.int64)),))
