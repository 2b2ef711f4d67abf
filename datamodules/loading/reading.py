"""Two ways to read faster without worker processes. Neither changes a batch."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
import torch

from batchwell.batch import Batch, Ragged, Sparse
from batchwell.datamodules.loading.sampler import Request

Read = Callable[[Request], tuple[int, Batch]]


def read_ahead(read: Read, requests: Iterator[Request], num_threads: int) -> Iterator[tuple[int, Batch]]:
    """Reads the next few batches on threads."""
    pending: deque[Future[tuple[int, Batch]]] = deque()
    with ThreadPoolExecutor(num_threads, thread_name_prefix="batchwell") as pool:
        for request in requests:
            pending.append(pool.submit(read, request))
            if len(pending) > num_threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def read_together(read: Read, requests: Iterator[Request], num_examples: int) -> Iterator[tuple[int, Batch]]:
    """Reads about `num_examples` of one epoch at a time, and cuts them into their batches."""
    for first in requests:
        parts = [request.indices for request in islice(requests, max(num_examples // len(first.indices) - 1, 0))]
        if not parts:
            yield read(first)
            continue
        epoch, joined = read(Request(first.epoch, np.concatenate([first.indices, *parts])))
        stop = 0
        for size in map(len, (first.indices, *parts)):
            start, stop = stop, stop + size
            yield epoch, {name: _rows(field, start, stop) for name, field in joined.items()}


def _rows(field: Any, start: int, stop: int) -> Any:
    """Consecutive examples of a field. Unlike `select`, this copies no values."""
    if not isinstance(field, Ragged | Sparse):
        return field[start:stop]
    levels = []
    for level in field.offsets if isinstance(field, Ragged) else (*field.offsets, field.row_offsets):
        bounds = level.numpy()[start : stop + 1]
        start, stop = bounds[0], bounds[-1]
        levels.append(torch.from_numpy(bounds - start))
    if isinstance(field, Ragged):
        return Ragged(field.values[start:stop], tuple(levels))
    weights = None if field.weights is None else field.weights[start:stop]
    return Sparse(field.indices[start:stop], weights, levels[-1], field.num_columns, tuple(levels[:-1]))
