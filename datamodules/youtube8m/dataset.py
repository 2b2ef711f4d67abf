"""Reads YouTube-8M videos by random access, straight from the shards."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from batchwell.batch import Batch, Ragged
from batchwell.buffers import recycled_empty
from batchwell.datamodules.loading.dataset import BatchDataset, Indices
from batchwell.datamodules.loading.keys import Keys
from batchwell.datamodules.youtube8m.mean_records import MeanVideos, parse_means
from batchwell.datamodules.youtube8m.ranges import is_url
from batchwell.datamodules.youtube8m.records import AUDIO_WIDTH, RGB_WIDTH, Video, parse_video
from batchwell.datamodules.youtube8m.split_index import SplitIndex
from batchwell.datamodules.youtube8m.tfrecord import FOOTER_BYTES, HEADER_BYTES, join_if_intact, verified_payload
from batchwell.offsets import array_offsets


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
        self.read_together = 0 if self.read_ahead else 1024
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
        batch = self._read_frames(indices) if self.level == "frame" else self._read_means(indices)
        if self.num_classes is None:
            del batch["labels"]
        else:
            self._check_labels(indices, batch["labels"], self.num_classes)
        return batch

    def _read_frames(self, indices: Indices) -> Batch:
        # A record's size bounds its frames, so each video can go to its place while it is still in the CPU's cache.
        rows = int((self.index.sizes(indices) // (RGB_WIDTH + AUDIO_WIDTH)).clip(max=self.frame_limit).sum())
        rgb, audio = (recycled_empty((rows, width), torch.uint8).numpy() for width in (RGB_WIDTH, AUDIO_WIDTH))
        ids, labels, offsets = [], [], [0]
        for video in self._parsed(indices, self.index.read(indices)):
            start, length = offsets[-1], min(len(video.rgb), self.frame_limit)
            rgb[start : start + length], audio[start : start + length] = video.rgb[:length], video.audio[:length]
            offsets.append(start + length)
            labels.append(video.labels)
            ids.append(video.id)
        frames = {"rgb": _ragged(rgb[: offsets[-1]], offsets), "audio": _ragged(audio[: offsets[-1]], offsets)}
        return {**frames, "labels": _ragged(*_joined(labels)), "id": ids}

    def _read_means(self, indices: Indices) -> Batch:
        stored_order = indices.argsort()  # opens each shard once
        in_order, rows = indices[stored_order], stored_order.argsort()
        sizes = self.index.sizes(in_order)
        data, ends = join_if_intact(self.index.read(in_order), sizes), sizes.cumsum()[rows]
        means = parse_means(data, ends - sizes[rows] + HEADER_BYTES, ends - FOOTER_BYTES) if data else None
        if means is None:
            places = zip((ends - sizes[rows]).tolist(), ends.tolist(), strict=True)
            records = (data[start:end] for start, end in places) if data else self.index.read(indices)
            ids, labels, rgb, audio = zip(*self._parsed(indices, records), strict=True)
            means = MeanVideos(list(ids), *_joined(labels), np.stack(rgb), np.stack(audio))
        features = {"rgb": torch.from_numpy(means.rgb), "audio": torch.from_numpy(means.audio)}
        return {**features, "labels": _ragged(means.classes, means.class_offsets), "id": means.ids}

    def _parsed(self, indices: Indices, records: Iterable[bytes | memoryview]) -> Iterator[Video]:
        for record, number, size in zip(records, indices.tolist(), self.index.sizes(indices).tolist(), strict=True):
            try:
                video = parse_video(verified_payload(record, size))
                if video.level != self.level:
                    raise ValueError(f"mixed levels: this record is {video.level}-level, the others {self.level}-level")
            except ValueError as fault:
                raise ValueError(
                    f"{self.index.place(number)}: {fault}. Fetch the file again, or have skip_corrupt=True "
                    "leave bad records out while indexing."
                ) from None
            yield video

    def _check_labels(self, indices: Indices, labels: Ragged, num_classes: int) -> None:
        classes = labels.values.numpy()
        if len(wrong := np.flatnonzero((classes < 0) | (classes >= num_classes))):
            video = indices[labels.offsets[0].numpy().searchsorted(wrong[0], "right") - 1]
            raise ValueError(
                f"{self.index.place(video)}: label {classes[wrong[0]]} is outside 0 to {num_classes - 1}. "
                "Set num_classes: the 2017 release has 4716, later ones 3862."
            )


def _joined(labels: Sequence[Sequence[int]]) -> tuple[Indices, Indices]:
    return np.fromiter(chain.from_iterable(labels), np.int64), array_offsets([*map(len, labels)])


def _ragged(values: np.ndarray, offsets: Indices | list[int]) -> Ragged:
    return Ragged(torch.from_numpy(values), (torch.from_numpy(np.array(offsets, np.int64)),))
