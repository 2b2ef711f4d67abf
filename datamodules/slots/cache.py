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

from batchwell.batch import Batch, Ragged, Sparse, num_examples
from batchwell.datamodules.loading.dataset import BatchDataset, Indices
from batchwell.datamodules.loading.keys import Keys, content_keys
from batchwell.datamodules.storage.arrays import ArrayWriter, MappedArray
from batchwell.offsets import array_offsets
from batchwell.rows import gather_examples
from batchwell.transforms.slot import Slot

FORMAT_VERSION = 1

_SUMMARY = "summary.json"
_KEYS_AT_ONCE = 512


def write_columns(folder: Path, batches: Iterable[Batch]) -> None:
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
            values, levels = _take_apart(field)
            for part, array in enumerate(values):
                append(f"{number}-values{part}", array)
            for level, offsets in enumerate(levels):
                name = f"{number}-offsets{level}"
                append(name, offsets[1:] + totals[name] if size else offsets)
                totals[name] = totals.get(name, 0) + offsets[-1]
        size += num_examples(field)
    contents = hashlib.sha256(b"".join(hasher.digest() for _, hasher in files.values()))
    summary = {"slots": names, "size": size, "fingerprint": contents.hexdigest()[:20]}
    (folder / _SUMMARY).write_text(json.dumps(summary), encoding="utf-8")


class StoredSlots(BatchDataset):
    """The examples that ``write_columns`` stored, mapped into memory."""

    def __init__(self, folder: Path, slots: Mapping[str, Slot], length_slot: str | None) -> None:
        self._summary = json.loads((folder / _SUMMARY).read_bytes())
        self.slots = {name: slots[name] for name in self._summary["slots"]}
        self._values, self._offsets = (
            {
                name: [MappedArray(path) for path in sorted(folder.glob(f"{number}-{part}?.npy"))]
                for number, name in enumerate(self.slots)
            }
            for part in ("values", "offsets")
        )
        if length_slot is not None and length_slot in self.slots:
            starts, *inner = (level.array for level in self._offsets[length_slot][: slots[length_slot].levels])
            self.lengths = np.diff(inner[0][starts] if inner else starts)

    def __len__(self) -> int:
        return int(self._summary["size"])

    @property
    def fingerprint(self) -> str:
        return str(self._summary["fingerprint"])

    @cached_property
    def example_keys(self) -> Keys:
        return slot_keys(self)

    def read(self, indices: Indices) -> Batch:
        return {name: self._read_slot(name, indices) for name in self.slots}

    def _read_slot(self, name: str, rows: Indices) -> Any:
        offsets = [level.array for level in self._offsets[name]]
        (values, levels), *weights = (gather_examples(part.array, offsets, rows) for part in self._values[name])
        slot = self.slots[name]
        if slot.kind == "text":
            text = values.numpy().tobytes()
            return [text[start:stop].decode(errors="surrogatepass") for start, stop in pairwise(levels[0].tolist())]
        if slot.kind in ("dense", "index"):
            return Ragged(values, levels) if levels else values
        assert slot.dim is not None
        return Sparse(values, weights[0][0] if weights else None, levels[-1], slot.dim, levels[:-1])


def slot_keys(dataset: BatchDataset) -> Keys:
    """A key for the contents of all slots of each example."""
    keys = []
    for chunk in np.split(np.arange(len(dataset)), range(_KEYS_AT_ONCE, len(dataset), _KEYS_AT_ONCE)):
        fields = map(_take_apart, dataset.read(chunk).values())
        keys.append(
            content_keys(np.stack([content_keys(part, levels) for parts, levels in fields for part in parts], 1))
        )
    return np.concatenate(keys)


def _take_apart(field: Any) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
    if isinstance(field, list):
        texts = [text.encode(errors="surrogatepass") for text in field]
        return [np.frombuffer(b"".join(texts), np.uint8)], [array_offsets([*map(len, texts)])]
    if isinstance(field, Sparse):
        values, levels = [field.indices, field.weights], [*field.offsets, field.row_offsets]
    else:
        values, levels = ([field.values], list(field.offsets)) if isinstance(field, Ragged) else ([field], [])
    return [part.numpy() for part in values if part is not None], [level.numpy() for level in levels]
