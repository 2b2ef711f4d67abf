import numpy as np
import torch

from batchwell import Ragged
from batchwell.transforms import Slot

SEEDS = range(8)
KINDS = ("dense", "index", "sparse_binary", "sparse_float")
DIM = 5
TWELVE_SLOTS = {f"{kind}{levels}": Slot(kind, DIM, levels) for kind in KINDS for levels in range(3)}
SENTENCE_SLOTS = {"id": Slot("text"), "tokens": Slot("index", 20, levels=1), "label": Slot("index", 2)}


def random_ragged(seed, *, levels=1, width=3, dtype=torch.float32):
    """A third of the sequences are empty, and with seed 0 all are."""
    rng = np.random.default_rng(seed)
    count, lengths = int(rng.integers(2, 7)), []
    for level in range(levels):
        lengths.append(rng.integers(-2, 7, count).clip(0) * (seed > 0 or level + 1 < levels))
        count = lengths[-1].sum()
    return Ragged.from_lengths(torch.tensor(rng.normal(size=(count, width)), dtype=dtype), *lengths)


def random_value(rng, slot, levels=None):
    levels = slot.levels if levels is None else levels
    if levels:
        return [random_value(rng, slot, levels - 1) for _ in range(rng.integers(4))]
    columns = rng.integers(slot.dim, size=rng.integers(4)).tolist()
    numbers = (rng.integers(-16, 16, slot.dim) / 8).tolist()
    pairs = list(zip(columns, numbers, strict=False))
    return {"dense": numbers, "index": int(rng.integers(slot.dim)), "sparse_binary": columns}.get(slot.kind, pairs)


def random_samples(seed, count, slots=TWELVE_SLOTS):
    rng = np.random.default_rng(seed)
    return [{name: random_value(rng, slot) for name, slot in slots.items()} for _ in range(count)]


def sentences(count, seed=0):
    """Synthetic sentences, which hold their label as one of their tokens."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=count).tolist()
    tokens = [rng.permutation([label, *rng.integers(2, 20, rng.integers(9))]).tolist() for label in labels]
    return [{"id": f"é{i}", "tokens": tokens[i], "label": labels[i]} for i in range(count)]


def as_lists(field):
    """A field in the form of the samples that it came from."""
    if isinstance(field, list):
        return [part if isinstance(part, str | int | tuple) else as_lists(part) for part in field]
    return field.tolist() if torch.is_tensor(field) else as_lists(field.to_list())
