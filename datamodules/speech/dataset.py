"""One split of cached speech, served in a chosen set of symbols and with chosen statistics."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from batchwell.batch import Batch, Ragged
from batchwell.buffers import recycled_empty
from batchwell.datamodules.loading.dataset import BatchDataset, Indices
from batchwell.datamodules.loading.keys import content_keys
from batchwell.datamodules.speech.cache import UNALIGNED, Statistics, StoredUtterances
from batchwell.datamodules.storage.arrays import gather_ragged
from batchwell.offsets import array_offsets, gather_rows
from batchwell.transforms.pad import IGNORED_LABEL


class SpeechDataset(BatchDataset):
    """Examples of `features` `[T, D]`, `phonemes` `[L]`, `id` and, optionally, `frame_labels` and `alignment` `[T]`.

    Args:
        stored: The cached split.
        alignments: Whether to give each frame's label, and that label's position.
        padded: Whether `batch` pads as it gathers, which saves the second copy that `Pad` would make.

    Attributes:
        unusable_reason: Why it cannot be read with the symbols and statistics at hand, as a message.
    """

    lengths: Indices

    def __init__(self, stored: StoredUtterances, *, alignments: bool, padded: bool) -> None:
        self.stored, self.alignments, self.padded = stored, alignments, padded
        self.lengths = stored.frame_counts
        self.unusable_reason: str | None = None
        self.watched_files = [stored.features.path]  # any change to the sources leads to another one
        self._frame_starts = array_offsets(self.lengths)

    def configure(self, labels: Mapping[str, int | None], statistics: Statistics | None) -> None:
        """Sets each stored symbol's label, or None to drop it, and the statistics to normalise by."""
        table = [IGNORED_LABEL if labels[symbol] is None else labels[symbol] for symbol in self.stored.symbols]
        stored_labels = np.array(table, np.int64)[self.stored.labels]
        kept = stored_labels != IGNORED_LABEL
        self._stored_label_starts, kept_before = array_offsets(self.stored.label_counts), array_offsets(kept)
        self._labels, self._label_starts = stored_labels[kept], kept_before[self._stored_label_starts]
        positions = kept_before[:-1] - np.repeat(self._label_starts[:-1], self.stored.label_counts)
        # Each stored label's value and position after the drops. Unaligned frames look up the extra last column.
        self._frame_table = np.full((2, len(kept) + 1), IGNORED_LABEL)
        self._frame_table[:, :-1] = np.where(kept, [stored_labels, positions], IGNORED_LABEL)
        self._rescaling = _rescaling(self.stored.applied, statistics)

    @property
    def fingerprint(self) -> str:
        return self.stored.fingerprint

    @cached_property
    def example_keys(self) -> NDArray[np.uint64]:
        return content_keys(np.stack([self.stored.checksums, self.lengths], 1))

    def __len__(self) -> int:
        return len(self.lengths)

    def read(self, indices: Indices) -> Batch:
        rows, frame_offsets = gather_rows([self._frame_starts], indices)
        fields = {
            "features": Ragged(self._frames(rows), frame_offsets),
            "phonemes": gather_ragged(self._labels, self._label_starts, indices),
        }
        if self.alignments:
            for name, values in self._framewise(rows, np.repeat(indices, self.lengths[indices])).items():
                fields[name] = Ragged(torch.from_numpy(values), frame_offsets)
        return {**fields, "id": self._ids(indices)}

    def batch(self, indices: Indices) -> Batch:
        if not self.padded:
            return super().batch(indices)
        rows, lengths, real = _padded_rows(self._frame_starts, indices)
        label_rows, counts, labelled = _padded_rows(self._label_starts, indices)
        fields = {"phonemes": self._labels.take(label_rows, mode="clip") * labelled}
        sizes = {"features": (lengths, real), "phonemes": (counts, labelled)}
        if self.alignments:
            for name, values in self._framewise(rows, indices[:, None]).items():
                fields[name], sizes[name] = np.where(real, values, IGNORED_LABEL), (lengths.copy(), real.copy())
        batch: Batch = {name: torch.from_numpy(values) for name, values in fields.items()}
        batch["id"], batch["index"] = self._ids(indices), torch.from_numpy(indices.astype(np.int64))
        for name, (own_lengths, mask) in sizes.items():
            batch[f"{name}_lengths"], batch[f"{name}_mask"] = torch.from_numpy(own_lengths), torch.from_numpy(mask)
        features = self._frames(rows)
        features.numpy()[~real] = 0
        return {"features": features, **batch}

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self.unusable_reason:
            raise ValueError(self.unusable_reason)
        example = super().__getitem__(index)
        return {name: value for name, value in example.items() if not name.endswith(("_lengths", "_mask"))}

    def positions(self, index: int) -> Indices | None:
        """The label position of each frame of one utterance, whether or not batches hold alignments."""
        rows = np.arange(*self._frame_starts[index : index + 2])
        return None if self.stored.positions is None else self._framewise(rows, np.array([index]))["alignment"]

    def _frames(self, rows: Indices) -> torch.Tensor:
        source = self.stored.features.array
        frames = recycled_empty((*rows.shape, source.shape[1]), torch.float32)
        # One call, which releases the GIL throughout. In any other mode it would go through a buffer.
        gathered = source.take(rows, 0, frames.numpy(), mode="clip")
        if self._rescaling is not None:
            gathered -= self._rescaling[0]
            gathered /= self._rescaling[1]
        return frames

    def _framewise(self, rows: Indices, owners: Indices) -> dict[str, Indices]:
        """The label and the label position of stored frames, which belong to the utterances `owners`."""
        assert self.stored.positions is not None
        positions = self.stored.positions.array[rows]
        columns = np.where(positions == UNALIGNED, -1, positions + self._stored_label_starts[owners])
        return {"frame_labels": self._frame_table[0, columns], "alignment": self._frame_table[1, columns]}

    def _ids(self, indices: Indices) -> list[str]:
        return [self.stored.ids[index] for index in indices.tolist()]


def _padded_rows(starts: Indices, indices: Indices) -> tuple[Indices, Indices, NDArray[np.bool_]]:
    """The rows `[B, T]` of each sequence, whose last is repeated as padding; the lengths; the mask."""
    first, stop = starts[indices], starts[indices + 1]
    lengths = stop - first
    rows = first[:, None] + np.arange(lengths.max())
    return np.minimum(rows, stop[:, None] - 1), lengths, rows < stop[:, None]


def _rescaling(applied: Statistics | None, wanted: Statistics | None) -> NDArray[np.float32] | None:
    """The mean and deviation that turn features normalised by `applied` into features normalised by `wanted`."""
    if wanted is None or wanted == applied:
        return None
    mean, std = np.array(wanted["mean"]), np.array(wanted["std"])
    if applied is not None:
        mean, std = (mean - applied["mean"]) / applied["std"], std / applied["std"]
    return np.array([mean, std], np.float32)
