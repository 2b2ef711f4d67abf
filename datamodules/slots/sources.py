"""Where `SlotDataModule` finds its examples: in a JSON Lines file, or in a dataset of the user's."""

import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from batchwell.batch import Batch
from batchwell.datamodules.formats.text import read_json_lines
from batchwell.datamodules.loading.dataset import BatchDataset, Indices
from batchwell.datamodules.loading.keys import Keys, row_keys
from batchwell.datamodules.options import Split
from batchwell.datamodules.slots.cache import slot_keys
from batchwell.datamodules.storage.cache import digest
from batchwell.offsets import offsets_at
from batchwell.transforms.collate import collate_samples
from batchwell.transforms.slot import Slot

_CHUNK = 512  # examples held as Python objects at once
_NUM_PROBES = 8


class Examples(Protocol):
    """A list, or any map-style dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def collate_json_lines(path: Path, slots: Mapping[str, Slot], *, partial: bool) -> Iterator[Batch]:
    """Yields a file's examples in checked batches. With `partial`, slots that the first one lacks are left out."""
    lines, is_first = read_json_lines(path), True
    while chunk := list(islice(lines, _CHUNK)):
        numbers, samples = zip(*chunk, strict=True)
        slots = _slots_present_in(slots, samples[0]) if partial and is_first else slots
        yield collate_samples(slots, samples, place=f"{path}, line", numbers=numbers)
        is_first = False
    if is_first:
        raise ValueError(f"{path} holds no examples. Expected one JSON object per line, with the keys {list(slots)}.")


class CollatedDataset(BatchDataset):
    """A user's dataset, collated batch by batch. `lengths` costs a pass over it, made only if `length_slot` is set."""

    def __init__(
        self, examples: Examples, slots: Mapping[str, Slot], split: Split, length_slot: str | None = None
    ) -> None:
        if not len(examples):
            raise ValueError(f"The {split} dataset is empty. Leave the option out if there is no such split.")
        self.examples, self.split = examples, split
        self.slots = _slots_present_in(slots, examples[0]) if split == "predict" else slots
        probe = self._probe()
        self._fingerprint = probe if probe == self._probe() else ""
        if not self._fingerprint:
            warnings.warn(
                f"The {split} dataset gives other values each time it is read, so its batches can be neither repeated "
                "nor resumed exactly. Move its random steps to train_transforms, where PerExample seeds them.",
                stacklevel=2,
            )
        if length_slot is not None and length_slot in self.slots:
            chunks = np.split(np.arange(len(self)), range(_CHUNK, len(self), _CHUNK))
            starts = (offsets_at(self.read(chunk)[length_slot].offsets, 0) for chunk in chunks)
            self.lengths = torch.cat([offsets.diff() for offsets in starts]).numpy()

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def example_keys(self) -> Keys | None:
        if isinstance(self.examples, list):
            return slot_keys(self)
        # Reading a whole dataset may take hours, so only the very same one is recognised.
        return row_keys(self._fingerprint, np.arange(len(self))) if self._fingerprint else None

    def read(self, indices: Indices) -> Batch:
        numbers = indices.tolist()
        fetch_many = getattr(self.examples, "__getitems__", None)
        samples = fetch_many(numbers) if fetch_many else [self.examples[number] for number in numbers]
        return collate_samples(self.slots, samples, place=f"The {self.split} split, example", numbers=numbers)

    def _probe(self) -> str:
        batch = self.read(np.linspace(0, len(self) - 1, _NUM_PROBES).astype(np.int64))
        leaves = tree_leaves(batch)
        return digest(*(leaf.numpy().tobytes() if torch.is_tensor(leaf) else ascii(leaf).encode() for leaf in leaves))


def _slots_present_in(slots: Mapping[str, Slot], sample: Any) -> Mapping[str, Slot]:
    if isinstance(sample, tuple | list):
        sample = dict(zip(slots, sample, strict=False))
    return {name: slot for name, slot in slots.items() if isinstance(sample, Mapping) and name in sample} or slots
