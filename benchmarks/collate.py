"""Collating lists of tokens with their labels, on synthetic sentences as long as those of sentence polarity."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from batchwell.transforms import Collate, Pad, Slot
from benchmarks.harness import Side, Work, compare

BATCH_SIZE, NUM_BATCHES, NUM_WORDS = 256, 400, 10_000
SLOTS = {"tokens": Slot("index", NUM_WORDS, levels=1), "label": Slot("index", 2)}

Samples = list[tuple[list[int], int]]


def run(folder: Path) -> Iterator[str]:
    """Compares the default, ragged batch, and then the padded one, with what people write by hand."""
    for form in ("ragged", "padded"):
        yield compare(
            f"Collating {BATCH_SIZE} token lists with labels, {form}",
            Side("batchwell `Collate`, every value checked", f"{__name__}:{form}"),
            [Side("`torch.tensor` + `pad_sequence`", f"{__name__}:by_hand")],
            floors=[Side("reading the Python integers, by `sum`", f"{__name__}:floor")],
            amount=BATCH_SIZE * NUM_BATCHES,
            unit="samples/s",
            passes=9,
        )


def ragged() -> Work:
    """Our default. It is padded only to be compared."""
    return _work(Collate(SLOTS), finish=Pad())


def padded() -> Work:
    """Ours, with padding, lengths and a mask."""
    return _work(Collate(SLOTS, transforms=[Pad()]))


def by_hand() -> Work:
    """The usual `collate_fn`."""

    def collate(samples: Samples) -> dict[str, Any]:
        sentences, labels = zip(*samples, strict=True)
        tokens = pad_sequence([torch.tensor(words, dtype=torch.int64) for words in sentences], batch_first=True)
        return {"tokens": tokens, "tokens_lengths": torch.tensor([*map(len, sentences)]), "label": torch.tensor(labels)}

    return _work(collate)


def floor() -> Work:
    """Visits each token once, in C."""
    return _work(lambda samples: [sum(words) for words, _ in samples])


def _work(collate: Callable[[Samples], Any], finish: Callable[[Any], Any] = lambda batch: batch) -> Work:
    rng = np.random.default_rng(0)
    words = list(range(NUM_WORDS))  # as from a vocabulary, equal tokens are one object
    lengths = rng.normal(21, 9.4, (NUM_BATCHES, BATCH_SIZE)).round().clip(1, 59).astype(int).tolist()
    batches = [
        [([words[token] for token in rng.integers(NUM_WORDS, size=length).tolist()], length % 2) for length in row]
        for row in lengths
    ]

    def one_pass() -> None:
        for samples in batches:
            collate(samples)

    def values() -> dict[str, Any]:
        finished = [finish(collate(samples)) for samples in batches]
        names = ("tokens", "tokens_lengths", "label")
        return {name: torch.cat([batch[name].flatten() for batch in finished]) for name in names}

    return Work(one_pass, values)
