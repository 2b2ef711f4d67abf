"""One split of cached speech, in a chosen set of symbols and with chosen statistics."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from batchwell.batch.containers import Batch, Ragged
from batchwell.batch.offsets import array_offsets, gather_rows, ranges_end_to_end
from batchwell.datamodules.loading.dataset import BatchDataset, Indices
from batchwell.datamodules.loading.keys import content_keys
from batchwell.datamodules.speech.cache import StoredSplit
from batchwell.datamodules.speech.signal_cache import Statistics
from batchwell.datamodules.speech.signals import CachedFeatures, Waveforms
from batchwell.datamodules.speech.source import UNALIGNED
from batchwell.spelling import Units, join_symbols
from batchwell.transforms.pad import IGNORED_LABEL


class SpeechDataset(BatchDataset):
    """Examples of `features` `[T, D]` or `waveform` `[S]`, `phonemes` `[L]`, `id` and the optional fields.

    Args:
        stored: The cached split.
        signals: What reads its sound.
        alignments: Whether to give `frame_labels` and `alignment` `[T]`: each frame's label, and its position.
        speakers: Whether to give `speaker`, if any is known.
        padded: Whether `batch` may pad as it gathers, which saves the second copy that `Pad` would make.

    Attributes:
        unusable_reason: Why it cannot be read with the symbols and statistics at hand, as a message.
    """

    lengths: Indices

    def __init__(
        self,
        stored: StoredSplit,
        signals: CachedFeatures | Waveforms,
        *,
        alignments: bool,
        speakers: bool,
        padded: bool,
    ) -> None:
        self.stored, self.signals, self.alignments = stored, signals, alignments
        self.padded = padded and isinstance(signals, CachedFeatures)
        self.read_ahead = 2 if isinstance(signals, Waveforms) or torch.get_num_threads() > 1 else 0
        self.lengths = stored.signals.frame_counts
        self.unusable_reason: str | None = None
        # Any change to the sources leads to other entries.
        self.watched_files = [stored.signals.features.path, stored.transcripts.labels.path]
        self._gives_speakers = speakers and any(stored.signals.speakers)
        self._frame_starts = array_offsets(self.lengths)
        self._stored_label_starts = array_offsets(stored.transcripts.label_counts)

    def configure(self, labels: Mapping[str, int | None], statistics: Statistics | None, text: Units | None) -> None:
        """Sets each stored symbol's label, or None to drop it; the statistics; and the units of `text`, if wanted."""
        transcripts, self._text_units = self.stored.transcripts, text
        self._table = np.array(
            [IGNORED_LABEL if labels[each] is None else labels[each] for each in transcripts.symbols], np.int64
        )
        self._kept_labels, self._label_starts = None, self._stored_label_starts
        self.signals.normalize_by(statistics)
        if transcripts.positions is None and IGNORED_LABEL not in self._table:
            return  # the labels of a large corpus stay on disk
        values = self._table[transcripts.labels.array]
        kept = values != IGNORED_LABEL
        kept_before = array_offsets(kept)
        self._kept_labels, self._label_starts = values[kept], kept_before[self._stored_label_starts]
        if transcripts.positions is not None:
            positions = kept_before[:-1] - np.repeat(self._label_starts[:-1], transcripts.label_counts)
            # Each stored label's value and position after the drops. Unaligned frames look up the extra last column.
            self._frame_table = np.full((2, len(kept) + 1), IGNORED_LABEL)
            self._frame_table[:, :-1] = np.where(kept, [values, positions], IGNORED_LABEL)

    @property
    def fingerprint(self) -> str:
        return self.stored.transcripts.fingerprint

    @cached_property
    def example_keys(self) -> NDArray[np.uint64]:
        return content_keys(np.stack([self.stored.signals.checksums, self.stored.signals.frame_counts], 1))

    def __len__(self) -> int:
        return len(self.lengths)

    def read(self, indices: Indices) -> Batch:
        rows, offsets = gather_rows([self._label_starts], indices)
        fields = {
            self.signals.field: self.signals.read(indices),
            "phonemes": Ragged(torch.from_numpy(self._labels(rows)), offsets),
        }
        if self.alignments:
            rows, offsets = gather_rows([self._frame_starts], indices)
            for name, values in self._framewise(rows, np.repeat(indices, offsets[0].diff().numpy())).items():
                fields[name] = Ragged(torch.from_numpy(values), offsets)
        return {**fields, **self._strings(indices)}

    def batch(self, indices: Indices) -> Batch:
        if not self.padded:
            return super().batch(indices)
        assert isinstance(self.signals, CachedFeatures)
        lengths = self.lengths[indices].astype(np.int64)
        real = np.arange(lengths.max()) < lengths[:, None]
        label_rows, counts, labelled = _padded_rows(self._label_starts, indices)
        fields = {"phonemes": self._labels(label_rows) * labelled}
        sizes = {"features": (lengths, real), "phonemes": (counts, labelled)}
        if self.alignments:
            for name, values in self._framewise(_padded_rows(self._frame_starts, indices)[0], indices[:, None]).items():
                fields[name], sizes[name] = np.where(real, values, IGNORED_LABEL), (lengths.copy(), real.copy())
        batch: Batch = {name: torch.from_numpy(values) for name, values in fields.items()}
        batch |= {**self._strings(indices), "index": torch.from_numpy(indices.astype(np.int64))}
        for name, (own_lengths, mask) in sizes.items():
            batch[f"{name}_lengths"], batch[f"{name}_mask"] = torch.from_numpy(own_lengths), torch.from_numpy(mask)
        return {"features": self.signals.read_padded(indices, real.shape[1]), **batch}

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self.unusable_reason:
            raise ValueError(self.unusable_reason)
        example = super().__getitem__(index)
        return {name: value for name, value in example.items() if not name.endswith(("_lengths", "_mask"))}

    def transcripts(self) -> Iterator[list[int]]:
        """The labels of every utterance, without its sound."""
        return (self._labels(np.arange(*span)).tolist() for span in pairwise(self._label_starts))

    def speakers(self, indices: Indices | Sequence[int]) -> list[str]:
        """Who speaks these utterances, or "", whether or not batches say so."""
        return list(self.stored.signals.speakers[indices])

    def positions(self, index: int) -> Indices | None:
        """The label position of each frame of one utterance, whether or not batches hold alignments."""
        if self.stored.transcripts.positions is None:
            return None
        return self._framewise(np.arange(*self._frame_starts[index : index + 2]), np.array([index]))["alignment"]

    def _labels(self, rows: Indices) -> Indices:
        if self._kept_labels is None:
            return self._table.take(self.stored.transcripts.labels.array.take(rows, mode="clip"))
        return np.asarray(self._kept_labels.take(rows, mode="clip"))

    def _framewise(self, rows: Indices, owners: Indices) -> dict[str, Indices]:
        """The label and the label position of stored frames, which belong to the utterances `owners`."""
        assert self.stored.transcripts.positions is not None
        positions = self.stored.transcripts.positions.array[rows]
        columns = np.where(positions == UNALIGNED, -1, positions + self._stored_label_starts[owners])
        return {"frame_labels": self._frame_table[0, columns], "alignment": self._frame_table[1, columns]}

    def _strings(self, indices: Indices) -> dict[str, list[str]]:
        ids = self.stored.transcripts.ids
        fields = {"id": [ids[index] for index in indices.tolist()]}
        if self._gives_speakers:
            fields["speaker"] = self.speakers(indices)
        if self._text_units:
            rows, offsets = ranges_end_to_end(
                self._stored_label_starts[indices], self._stored_label_starts[indices + 1]
            )
            symbols = self._symbols[self.stored.transcripts.labels.array[rows]].tolist()
            fields["text"] = [join_symbols(symbols[start:stop], self._text_units) for start, stop in pairwise(offsets)]
        return fields

    @cached_property
    def _symbols(self) -> NDArray[np.object_]:
        return np.array(self.stored.transcripts.symbols, object)


def _padded_rows(starts: Indices, indices: Indices) -> tuple[Indices, Indices, NDArray[np.bool_]]:
    """The rows `[B, T]` of each sequence, whose last is repeated as padding; the lengths; the mask."""
    first, stop = starts[indices], starts[indices + 1]
    lengths = stop - first
    rows = first[:, None] + np.arange(lengths.max())
    return np.minimum(rows, stop[:, None] - 1), lengths, rows < stop[:, None]
