"""Two ways to read faster without worker processes. Neither changes a batch."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
import torch

from batchwell.batch import Batch, Ragged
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
    if not isinstance(field, Ragged):
        return field[start:stop]
    offsets = field.offsets[0].numpy()[start : stop + 1]
    return Ragged(field.values[offsets[0] : offsets[-1]], (torch.from_numpy(offsets - offsets[0]),))
