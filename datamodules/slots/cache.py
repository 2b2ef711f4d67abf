"""Collated slots on disk: flat arrays that any batch can be gathered from."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.batch.containers import Batch, Ragged, Sparse, num_examples
from batchwell.batch.rows import gather_examples
from batchwell.datamodules.loading.dataset import Indices
from batchwell.datamodules.loading.keys import Keys
from batchwell.datamodules.slots.dataset import SlotDataset, take_apart
from batchwell.datamodules.slots.symbols import SymbolCounter, Symbols
from batchwell.datamodules.storage.arrays import ArrayWriter, MappedArray
from batchwell.transforms.slot import Slot

FORMAT_VERSION = 2

_SUMMARY = "summary.json"


def write_columns(folder: Path, batches: Iterable[Batch], counters: Mapping[str, SymbolCounter]) -> None:
    """Stores batches end to end, holding one at a time. Each slot gets its values, and offsets for each level."""
    files: dict[str, tuple[ArrayWriter, Any]] = {}
    totals: dict[str, int] = {}
    names, size = [], 0

    def append(name: str, rows: NDArray[Any]) -> None:
        writer, hasher = files.setdefault(name, (ArrayWriter(folder / f"{name}.npy"), hashlib.sha256()))
        writer.append(rows)
        hasher.update(rows.tobytes())

    for batch in batches:
        names = list(batch)
        for number, field in enumerate(batch.values()):
            values, levels = take_apart(field)
            for part, array in enumerate(values):
                append(f"{number}-values{part}", array)
            for level, offsets in enumerate(levels):
                name = f"{number}-offsets{level}"
                append(name, offsets[1:] + totals[name] if size else offsets)
                totals[name] = totals.get(name, 0) + offsets[-1]
        size += num_examples(field)
    contents = hashlib.sha256(b"".join(hasher.digest() for _, hasher in files.values()))
    symbols = {name: counter.symbols() for name, counter in counters.items()}
    for each in symbols.values():
        contents.update(json.dumps(each.names).encode())
    summary = {"slots": names, "size": size, "fingerprint": contents.hexdigest()[:20], "symbols": symbols}
    (folder / _SUMMARY).write_text(json.dumps(summary), encoding="utf-8")


class StoredSlots(SlotDataset):
    """The examples that ``write_columns`` stored, mapped into memory."""

    def __init__(self, folder: Path, slots: Mapping[str, Slot], length_slot: str | None, place: str) -> None:
        self._summary = json.loads((folder / _SUMMARY).read_bytes())
        symbols = {name: Symbols(*each) for name, each in self._summary.pop("symbols").items()}
        super().__init__({name: slots.get(name, Slot("text")) for name in self._summary["slots"]}, symbols, place)
        self._values, self._offsets = (
            {
                name: [MappedArray(path) for path in sorted(folder.glob(f"{number}-{part}?.npy"))]
                for number, name in enumerate(self.slots)
            }
            for part in ("values", "offsets")
        )
        if length_slot is not None and length_slot in self.slots:
            starts, *inner = (level.array for level in self._offsets[length_slot][: slots[length_slot].levels or 1])
            self.lengths = np.diff(inner[0][starts] if inner else starts)

    def __len__(self) -> int:
        return int(self._summary["size"])

    @property
    def fingerprint(self) -> str:
        return str(self._summary["fingerprint"])

    @cached_property
    def example_keys(self) -> Keys:
        return self.content_keys(np.arange(len(self)))

    def read_own(self, indices: Indices) -> Batch:
        return {name: self._read_slot(name, indices) for name in self.slots}

    def _read_slot(self, name: str, rows: Indices) -> Any:
        offsets = [level.array for level in self._offsets[name]]
        (values, levels), *weights = (gather_examples(part.array, offsets, rows) for part in self._values[name])
        slot = self.slots[name]
        if slot.kind == "text" and not slot.split:
            text = values.numpy().tobytes()
            return [text[start:stop].decode(errors="surrogatepass") for start, stop in pairwise(levels[0].tolist())]
        if not slot.kind.startswith("sparse"):
            return Ragged(values, levels) if levels else values
        assert slot.dim is not None
        return Sparse(values, weights[0][0] if weights else None, levels[-1], slot.dim, levels[:-1])
