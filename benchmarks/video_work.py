"""The work that every side of the YouTube-8M benchmark does. It imports only NumPy, as TensorFlow's side needs it."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np

from benchmarks.harness import Work

Form = Literal["floats", "bytes", "means"]

NUM_CLASSES = 3862
WIDTHS = {"rgb": 1024, "audio": 128}
SCALE, BIAS = 4 / 255, 4 / 512 - 2
SHUFFLE_BUFFER = 256  # far weaker than batchwell's shuffle of the whole split, and so cheaper for the peers


def epoch_of(batches: Callable[[], Iterable[Mapping[str, Any]]]) -> Work:
    """One pass over shuffled batches with `id`, `rgb`, `audio`, multi-hot `labels` and, for frames, `rgb_lengths`."""

    def values() -> dict[str, Any]:
        parts = [_summary(batch) for batch in batches()]
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        order = columns["id"].argsort()
        return {name: column[order] for name, column in columns.items()}

    def one_pass() -> object:
        epoch = batches()
        deque(epoch, maxlen=0)
        return epoch  # tf.data can take seconds to release an iterator, which is no part of the work

    return Work(one_pass, values)


def _summary(batch: Mapping[str, Any]) -> dict[str, Any]:
    summary = {
        "id": np.asarray(batch["id"]).astype(str),
        "labels": np.packbits(np.asarray(batch["labels"]) == 1, axis=1),
    }
    for name in WIDTHS:
        values = np.asarray(batch[name])
        if values.ndim == 3:  # the sum takes in the padding, so that must be zero
            values = values.sum(1, dtype=np.float64) / np.asarray(batch["rgb_lengths"])[:, None]
        summary[name] = values.copy()
    return summary
