"""One split of cached speech, served in a chosen set of symbols and with chosen statistics."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from batchwell.batch import Batch, Ragged
from batchwell.buffers import recycled_empty
from batchwell.datamodules.loading.dataset import BatchDataset, Indices
from batchwell.datamodules.storage.utterances import UNALIGNED, Statistics, StoredUtterances
from batchwell.transforms.pad import IGNORED_LABEL


class SpeechDataset(BatchDataset):
    """Examples of `features` `[T, D]`, `phonemes` `[L]`, `id` and, optionally, `frame_labels` and `alignment` `[T]`.

    Args:
        stored: The cached split.
        alignments: Whether to give each frame's label, and that label's position.
        padded: Whether `batch` pads the features as it gathers them, which saves the second copy that `Pad` would make.

    Attributes:
        lacks: What the datamodule could not find out without a training split or a checkpoint, as a message.
    """

    lengths: Indices

    def __init__(self, stored: StoredUtterances, *, alignments: bool, padded: bool) -> None:
        self.stored, self.alignments, self.padded = stored, alignments, padded
        self.lengths = stored.frame_counts
        self.lacks: str | None = None
        self._frame_starts = _offsets(self.lengths)

    def serve(self, labels: Mapping[str, int | None], statistics: Statistics | None) -> None:
        """Sets each stored symbol's label, or None to drop it, and the statistics to normalise by."""
        table = [IGNORED_LABEL if labels[symbol] is None else labels[symbol] for symbol in self.stored.symbols]
        stored_labels = np.array(table, np.int64)[self.stored.labels]
        kept = stored_labels != IGNORED_LABEL
        self._stored_label_starts, kept_before = _offsets(self.stored.label_counts), _offsets(kept)
        self._labels, self._label_starts = stored_labels[kept], kept_before[self._stored_label_starts]
        positions = kept_before[:-1] - np.repeat(self._label_starts[:-1], self.stored.label_counts)
        # Each stored label's value and position after the drops. Unaligned frames look up the extra last column.
        self._frame_table = np.full((2, len(kept) + 1), IGNORED_LABEL)
        self._frame_table[:, :-1] = np.where(kept, [stored_labels, positions], IGNORED_LABEL)
        self._rescaling = _rescaling(self.stored.applied, statistics)

    @property
    def fingerprint(self) -> str:
        return self.stored.fingerprint

    def __len__(self) -> int:
        return len(self.lengths)

    def read(self, indices: Indices) -> Batch:
        offsets = _offsets(self.lengths[indices])
        features = self._gather(indices, offsets[:-1], offsets[1:])
        return {"features": Ragged(features, (torch.from_numpy(offsets),)), **self._labels_and_ids(indices)}

    def batch(self, indices: Indices) -> Batch:
        if not self.padded:
            return super().batch(indices)
        lengths = self.lengths[indices]
        steps = np.arange(lengths.max())
        starts = np.arange(len(indices)) * len(steps)
        return {
            "features": self._gather(indices, starts, starts + len(steps)).view(len(indices), len(steps), -1),
            **self._labels_and_ids(indices),
            "index": torch.from_numpy(indices.astype(np.int64)),
            "features_lengths": torch.from_numpy(lengths),
            "features_mask": torch.from_numpy(steps < lengths[:, None]),
        }

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self.lacks:
            raise ValueError(self.lacks)
        return {name: value for name, value in super().__getitem__(index).items() if not name.startswith("features_")}

    def _gather(self, indices: Indices, starts: Indices, stops: Indices) -> torch.Tensor:
        """Copies each utterance into its range of rows, and zeroes the rest of that range."""
        source = self.stored.features.array
        gathered = recycled_empty((int(stops[-1]), source.shape[1]), torch.float32)
        rows = gathered.numpy()
        ranges = np.stack([self._frame_starts[indices], self.lengths[indices], starts, stops], axis=1)
        # One block copy an utterance is faster than any gather of single frames.
        for first, length, start, stop in ranges.tolist():
            frames, target = source[first : first + length], rows[start : start + length]
            if self._rescaling is None:
                target[:] = frames
            else:
                np.divide(np.subtract(frames, self._rescaling[0], out=target), self._rescaling[1], out=target)
            rows[start + length : stop] = 0
        return gathered

    def _labels_and_ids(self, indices: Indices) -> Batch:
        rows, offsets = _rows(self._label_starts, indices)
        fields: Batch = {"phonemes": Ragged(torch.from_numpy(self._labels[rows]), offsets)}
        if self.alignments and self.stored.positions is not None:
            rows, offsets = _rows(self._frame_starts, indices)
            positions = self.stored.positions.array[rows]
            columns = positions + np.repeat(self._stored_label_starts[indices], self.lengths[indices])
            columns[positions == UNALIGNED] = -1
            for name, values in zip(("frame_labels", "alignment"), self._frame_table, strict=True):
                fields[name] = Ragged(torch.from_numpy(values[columns]), offsets)
        return {**fields, "id": [self.stored.ids[index] for index in indices.tolist()]}


def _offsets(counts: NDArray[Any]) -> Indices:
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def _rows(starts: Indices, indices: Indices) -> tuple[Indices, tuple[torch.Tensor]]:
    counts = starts[indices + 1] - starts[indices]
    offsets = _offsets(counts)
    return np.repeat(starts[indices] - offsets[:-1], counts) + np.arange(offsets[-1]), (torch.from_numpy(offsets),)


def _rescaling(applied: Statistics | None, wanted: Statistics | None) -> NDArray[np.float32] | None:
    """The mean and deviation that turn features normalised by `applied` into features normalised by `wanted`."""
    if wanted is None or wanted == applied:
        return None
    mean, std = np.array(wanted["mean"]), np.array(wanted["std"])
    if applied is not None:
        mean, std = (mean - applied["mean"]) / applied["std"], std / applied["std"]
    return np.array([mean, std], np.float32)
