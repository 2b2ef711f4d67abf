"""What the splits of `SlotDataModule` share, wherever their examples lie."""

import math
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from batchwell.batch.containers import Batch, Ragged, Sparse
from batchwell.batch.offsets import array_offsets
from batchwell.datamodules.loading.dataset import BatchDataset, Indices
from batchwell.datamodules.loading.keys import Keys, content_keys
from batchwell.datamodules.slots.files import BYTES_PER_PIECE, EXAMPLES_PER_PIECE
from batchwell.datamodules.slots.symbols import SymbolCounter, Symbols, renumbering
from batchwell.transforms.slot import Slot

Parts = tuple[list[NDArray[Any]], list[NDArray[Any]]]


class SlotDataset(BatchDataset):
    """Examples whose symbols have the split's own numbers, and are returned in those of a vocabulary.

    Args:
        slots: The slots that it has.
        symbols: The symbols of those that have a vocabulary.
        place: How an error names an example, before its number.

    Attributes:
        unusable_reason: Why it cannot be read with the vocabularies at hand, as a message.
        oddity: What is worth a warning when it is read.
    """

    def __init__(self, slots: Mapping[str, Slot], symbols: Mapping[str, Symbols], place: str) -> None:
        self.slots, self.symbols, self.place = slots, symbols, place
        self.unusable_reason: str | None = None
        self.oddity: str | None = None
        self._tables: dict[str, Indices] = {}
        self._vocabularies: Mapping[str, Sequence[str]] = {}
        self._labels: Collection[str] = ()

    @abstractmethod
    def read_own(self, indices: Indices) -> Batch:
        """The fields of these examples, in the split's own numbers."""

    def read(self, indices: Indices) -> Batch:
        return _looked_up(self.read_own(indices), self._tables)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self.unusable_reason:
            raise ValueError(self.unusable_reason)
        return super().__getitem__(index)

    def use_vocabularies(self, vocabularies: Mapping[str, Sequence[str]], labels: Collection[str]) -> None:
        """Returns each slot in these numbers. Only in `labels` may a class be unknown, as -1."""
        self.unusable_reason = self.oddity = None
        self._vocabularies, self._labels = vocabularies, labels
        for name, own in self.symbols.items():
            self._tables[name] = table = renumbering(self.slots[name], own, vocabularies[name])
            if message := self._unseen_class(name, own, table):
                if name in labels:
                    self.oddity = f"{message} It is passed over; check that the row's cells are in their columns."
                else:
                    self.unusable_reason = message

    def in_vocabularies(self, batch: Batch, places: Sequence[int]) -> Batch:
        """A batch whose symbols are still strings, in the vocabularies' numbers."""
        tables = {}
        for name in self.symbols:
            counter = SymbolCounter(self.slots[name])
            batch[name] = counter.encode(batch[name], places)
            tables[name] = renumbering(self.slots[name], own := counter.symbols(), self._vocabularies[name])
            if name not in self._labels and (message := self._unseen_class(name, own, tables[name])):
                raise ValueError(message)
        return _looked_up(batch, tables)

    def _unseen_class(self, name: str, own: Symbols, table: Indices) -> str | None:
        if not (unseen := [n for n in np.flatnonzero(table < 0) if name not in self._labels or own.names[n]]):
            return None
        classes = self._vocabularies[name]
        known = ", ".join(map(repr, classes[:10])) + " ..." * (len(classes) > 10)
        source = "its vocabulary lacks" if self.slots[name].vocabulary else "training never saw"
        return (
            f"{self.place} {own.first_places[unseen[0]]}, slot {name!r}: {source} the class "
            f"{own.names[unseen[0]]!r:.80}. The classes are {known}."
        )

    def pieces(self, indices: Indices, example: Batch) -> list[Indices]:
        """The indices, in pieces that stay small if the examples are like this one."""
        step = min(max(BYTES_PER_PIECE // max(_num_bytes(map(take_apart, example.values())), 1), 1), EXAMPLES_PER_PIECE)
        return np.split(indices, range(step, len(indices), step))

    def content_keys(self, indices: Indices, max_bytes: float = math.inf) -> Keys:
        """A key for the contents of all slots of each example, or of the first ones that fill `max_bytes`."""
        by_name = {name: _text_keys(own.names).view(np.int64) for name, own in self.symbols.items()}
        keys, num_bytes = [], 0
        for piece in self.pieces(indices, self.read_own(indices[:1])):
            fields = [*map(take_apart, _looked_up(self.read_own(piece), by_name).values())]
            keys.append(
                content_keys(np.stack([content_keys(part, levels) for parts, levels in fields for part in parts], 1))
            )
            if (num_bytes := num_bytes + _num_bytes(fields)) >= max_bytes:
                break
        return np.concatenate(keys)


def take_apart(field: Any) -> Parts:
    """A field's arrays of values, and its levels of offsets."""
    if isinstance(field, list):
        texts = [text.encode(errors="surrogatepass") for text in field]
        return [np.frombuffer(b"".join(texts), np.uint8)], [array_offsets([*map(len, texts)])]
    if isinstance(field, Sparse):
        values, levels = [field.indices, field.weights], [*field.offsets, field.row_offsets]
    else:
        values, levels = ([field.values], list(field.offsets)) if isinstance(field, Ragged) else ([field], [])
    return [part.numpy() for part in values if part is not None], [level.numpy() for level in levels]


def _num_bytes(fields: Iterable[Parts]) -> int:
    return sum(part.nbytes for values, _ in fields for part in values)


def _text_keys(texts: list[str]) -> Keys:
    (encoded,), offsets = take_apart(texts)
    return content_keys(encoded, offsets)


def _looked_up(batch: Batch, tables: Mapping[str, Indices]) -> Batch:
    for name, table in tables.items():
        field = batch[name]
        values = torch.from_numpy(table[(field.values if isinstance(field, Ragged) else field).numpy()])
        batch[name] = field._replace(values=values) if isinstance(field, Ragged) else values
    return batch
