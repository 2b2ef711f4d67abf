"""Checking and collating the examples of a split: a file's once, and those of a user's dataset batch by batch."""

import copy
import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from batchwell.batch.containers import Batch, Ragged, select_examples
from batchwell.batch.offsets import offsets_at
from batchwell.datamodules.loading.dataset import Indices
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.loading.keys import Keys, row_keys
from batchwell.datamodules.loading.seeding import reseed, seeded
from batchwell.datamodules.options import Split
from batchwell.datamodules.slots.cache import write_columns
from batchwell.datamodules.slots.dataset import SlotDataset
from batchwell.datamodules.slots.files import ID, from_cell, match_columns, place_in, read_pieces
from batchwell.datamodules.slots.symbols import SymbolCounter
from batchwell.transforms.collate import collate_samples
from batchwell.transforms.slot import Slot

_NUM_PROBES = 8
_MAX_SAMPLE_EXAMPLES, _MAX_SAMPLE_BYTES = 100_000, 1 << 30  # reading a whole dataset may take hours
_TEXT = Slot("text")


class Examples(Protocol):
    """A list, or any map-style dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Collator:
    """Collates a split's examples, with the slots that have a vocabulary still as strings.

    To predict, it leaves out the slots that the first example lacks, and adds any `id`. A label is also left out if the
    first example has a placeholder for it. In later examples, a placeholder becomes -1, NaN or an empty list.

    Args:
        slots: The slots.
        first: The first example.
        place: How an error names an example, before its number.
        labels: The slots that are labels, if these examples are to be predicted.
    """

    def __init__(self, slots: Mapping[str, Slot], first: Any, place: str, labels: Collection[str] | None) -> None:
        self.names, self.place, self.labels = list(slots), place, labels
        if labels is not None and isinstance(given := self._as_mapping(first), Mapping):
            absent = {name for name in labels if _is_placeholder(slots[name], given.get(name))}
            kept = {name: slot for name, slot in slots.items() if name in given and name not in absent}
            slots = (kept or dict(slots)) | ({ID: _TEXT} if ID in given and ID not in slots else {})
        self.slots = dict(slots)
        self.counters = {name: SymbolCounter(slot) for name, slot in slots.items() if slot.has_vocabulary}

    def __call__(self, samples: Sequence[Any], numbers: Sequence[int]) -> Batch:
        slots = {name: _TEXT if slot.has_vocabulary else slot for name, slot in self.slots.items()}
        unknown: dict[str, list[int]] = {}
        if self.labels is not None or self.counters:
            samples = [self._tidied(sample, numbers[row], row, unknown) for row, sample in enumerate(samples)]
        batch = collate_samples(slots, samples, place=self.place, numbers=numbers)
        for name, rows in unknown.items():
            batch[name][rows] = -1
        return batch

    def encode(self, batch: Batch, numbers: Sequence[int]) -> Batch:
        """The slots that have a vocabulary, in the split's own numbers. Call it once for each example."""
        return {name: counter.encode(batch[name], numbers) for name, counter in self.counters.items()}

    def _as_mapping(self, sample: Any) -> Any:
        is_tuple = isinstance(sample, tuple | list) and len(sample) <= len(self.names)
        return dict(zip(self.names, sample, strict=False)) if is_tuple else sample

    def _tidied(self, sample: Any, number: int, row: int, unknown: dict[str, list[int]]) -> Any:
        if not isinstance(sample := self._as_mapping(sample), Mapping):
            return sample
        tidied = dict(sample)
        for name, slot in self.slots.items():
            value = sample.get(name)
            if name in (self.labels or ()) and _is_placeholder(slot, value):
                stand_ins = {"index": 0, "dense": np.full(slot.item_shape, np.nan), "category": "", "text": ""}
                tidied[name] = [] if slot.levels else stand_ins.get(slot.kind, [])
                if slot.kind == "index" and not slot.levels:
                    unknown.setdefault(name, []).append(row)
            elif name not in self.names:
                tidied[name] = str(_as_text(value))
            elif name in sample and slot.kind == "category" and _is_blank(value):
                raise ValueError(f"{self.place} {number}, slot {name!r}: the class is missing.")
            elif name in sample and slot.has_vocabulary:
                tidied[name] = _as_text(value)
        return tidied


def cache_file(folder: Path, path: Path, slots: Mapping[str, Slot], labels: Collection[str] | None) -> None:
    """Checks a file's examples and stores them in `folder`."""
    pieces = read_pieces(path, slots)
    if (first := next(pieces, None)) is None:
        raise ValueError(f"{path} holds no examples. Expected one per line or row, with the fields {list(slots)}.")
    collator = Collator(slots, first.samples[0], place_in(path), labels)

    def batches() -> Iterator[Batch]:
        for numbers, samples in chain([first], pieces):
            batch = collator(samples, numbers)
            yield batch | collator.encode(batch, numbers)

    write_columns(folder, batches(), collator.counters)


class CollatedDataset(SlotDataset):
    """A user's dataset or table, collated batch by batch. It is read through once if symbols or lengths are needed."""

    def __init__(
        self,
        examples: Examples,
        slots: Mapping[str, Slot],
        split: Split,
        length_slot: str | None,
        labels: Collection[str] | None,
    ) -> None:
        if not len(examples):
            raise ValueError(f"The {split} dataset is empty. Leave the option out if there is no such split.")
        self.examples = _by_position(examples, slots)
        self.memory_version = object()
        self._samples: dict[str, Keys | None] = {}
        # A Hugging Face dataset stores a class as its number.
        features = getattr(examples, "features", None)
        self._class_names = {
            name: column.names
            for name, column in (features.items() if isinstance(features, Mapping) else ())
            if name in slots and slots[name].kind == "category" and hasattr(column, "names")
        }
        place = f"The {split} split, example"
        self._collator = Collator(slots, self._fetch([0])[0], place, labels)
        probe = self._probe()
        self._fingerprint = probe if probe == self._probe() else ""
        if not self._fingerprint:
            warnings.warn(
                f"The {split} dataset gives other values each time it is read, so its batches can be neither repeated "
                "nor resumed exactly. Move its random steps to train_transforms, where PerExample seeds them.",
                stacklevel=2,
            )
        self._encoded: Batch = {}
        if self._collator.counters or length_slot in self._collator.slots:
            self._read_through(length_slot)
        symbols = {name: counter.symbols() for name, counter in self._collator.counters.items()}
        super().__init__(self._collator.slots, symbols, place)

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def example_keys(self) -> Keys | None:
        return self._repeatable_keys(np.arange(len(self)), math.inf)

    def sample_keys(self, indices: Indices) -> Keys | None:
        if isinstance(self.examples, list):
            return super().sample_keys(indices)
        if (name := digest(indices)) not in self._samples:
            chosen = np.random.default_rng(0).permutation(indices)[:_MAX_SAMPLE_EXAMPLES]
            self._samples[name] = self._repeatable_keys(chosen, _MAX_SAMPLE_BYTES)
        return self._samples[name]

    @property
    def position_keys(self) -> Keys | None:
        return row_keys(self._fingerprint, np.arange(len(self))) if self._fingerprint else None

    def read(self, indices: Indices) -> Batch:
        if self._fingerprint or not self._vocabularies:
            return super().read(indices)
        # The symbols that were numbered at setup would not belong to the values of this reading.
        return self.in_vocabularies(self._collate(indices), indices.tolist())

    def read_own(self, indices: Indices) -> Batch:
        rows = torch.from_numpy(indices)
        return self._collate(indices) | {name: select_examples(field, rows) for name, field in self._encoded.items()}

    def _repeatable_keys(self, indices: Indices, max_bytes: float) -> Keys | None:
        with seeded(0):
            if self._fingerprint:
                return self.content_keys(indices, max_bytes)
            steady = copy.copy(self)
            steady.examples = _SameNoise(self.examples)
            # If they still differ, the dataset has a generator of its own.
            return steady.content_keys(indices, max_bytes) if steady._probe() == steady._probe() else None

    def _fetch(self, numbers: list[int]) -> Sequence[Any]:
        fetch_many = getattr(self.examples, "__getitems__", None)
        samples = fetch_many(numbers) if fetch_many else [self.examples[number] for number in numbers]
        for name, names in self._class_names.items():
            samples = [each | {name: None if each[name] in (None, -1) else names[each[name]]} for each in samples]
        return samples

    def _collate(self, indices: Indices) -> Batch:
        return self._collator(self._fetch(indices.tolist()), indices.tolist())

    def _read_through(self, length_slot: str | None) -> None:
        parts, lengths = [], []
        for indices in self.pieces(np.arange(len(self)), self._collate(np.zeros(1, np.int64))):
            batch = self._collate(indices)
            parts.append(self._collator.encode(batch, indices.tolist()))
            if length_slot in batch:
                lengths.append(offsets_at((batch | parts[-1])[length_slot].offsets, 0).diff())
        self.lengths = torch.cat(lengths).numpy() if lengths else None
        self._encoded = {name: _joined([part[name] for part in parts]) for name in parts[0]}

    def _probe(self) -> str:
        leaves = tree_leaves(self._collate(np.linspace(0, len(self) - 1, _NUM_PROBES).astype(np.int64)))
        return digest(*(leaf.numpy().tobytes() if torch.is_tensor(leaf) else ascii(leaf).encode() for leaf in leaves))


class _SameNoise:
    """Gives every example the same random steps, so that equal examples stay equal. For use within `seeded`."""

    def __init__(self, examples: Examples) -> None:
        self.examples = examples

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Any:
        reseed(0)
        return self.examples[index]


def _joined(fields: list[Any]) -> Any:
    if not isinstance(fields[0], Ragged):
        return torch.cat(fields)
    return Ragged.from_lengths(
        torch.cat([each.values for each in fields]), torch.cat([each.lengths for each in fields])
    )


def _by_position(examples: Any, slots: Mapping[str, Slot]) -> Examples:
    """A pandas table or Series is indexed by its labels."""
    if hasattr(examples, "iloc"):
        return _frame_rows(examples, slots) if hasattr(examples, "columns") else list(examples)
    return cast(Examples, examples)


def _frame_rows(frame: Any, slots: Mapping[str, Slot]) -> list[dict[str, Any]]:
    """A pandas table's rows by position, whatever its index."""
    columns = {}
    for column, name in match_columns(slots, frame.columns).items():
        if (series := frame[column]).ndim > 1:
            raise ValueError(f"The DataFrame has two columns named {column!r}. Rename or remove one.")
        cells = zip(series.tolist(), series.isna().tolist(), strict=True)
        keeps_nan = name in slots and slots[name].kind == "dense" and series.dtype.kind == "f"
        columns[name] = [None if is_na and not keeps_nan else from_cell(slots.get(name), cell) for cell, is_na in cells]
    if not columns.keys() & slots.keys():
        raise ValueError(
            f"The DataFrame has the columns {list(frame.columns)[:20]}, and none of the slots {list(slots)}."
        )
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _is_blank(value: Any) -> bool:
    return (
        value is None
        or (isinstance(value, str) and not value.strip())
        or (isinstance(value, float) and math.isnan(value))
    )


def _is_placeholder(slot: Slot, value: Any) -> bool:
    """Whether a value stands in for an unknown label."""
    if slot.kind == "dense" and not slot.levels:
        return _is_blank(value) or (isinstance(value, list) and not value)
    return _is_blank(value) or (isinstance(value, Real | str) and value in (-1, "-1"))


def _as_text(value: Any) -> Any:
    """A table's reader may have taken a name for a number, and an empty cell for none."""
    if _is_blank(value):
        return ""
    value = value.item() if isinstance(value, torch.Tensor | np.generic) and not value.ndim else value
    if isinstance(value, Real) and not isinstance(value, Integral):
        return str(int(float(value))) if float(value).is_integer() else str(value)
    return value
