"""Two ways to read faster without worker processes. Neither changes a batch."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, chain, islice, pairwise
from typing import Any

import numpy as np
import torch

from batchwell.batch import Batch, Ragged, Sparse
from batchwell.datamodules.loading.sampler import Request

Read = Callable[[Request], Batch]

_EXAMPLES_PER_TASK = 192  # waking a thread costs as much as gathering a small batch


def read_batches(
    read: Read, requests: Iterator[Request], *, num_together: int, num_threads: int
) -> Iterator[tuple[int, Batch]]:
    """Yields each request's epoch and batch.

    Args:
        read: Reads any examples.
        requests: The batches of one epoch.
        num_together: About how many examples to read in one call, and then cut into their batches.
        num_threads: How many threads read ahead.
    """

    def read_group(group: list[Request]) -> list[tuple[int, Batch]]:
        epoch = group[0].epoch
        if len(group) == 1 or not num_together:
            return [(epoch, read(request)) for request in group]
        joined = read(Request(epoch, np.concatenate([request.indices for request in group])))
        borders = pairwise(accumulate((len(request.indices) for request in group), initial=0))
        return [(epoch, {name: _rows(field, *rows) for name, field in joined.items()}) for rows in borders]

    group_size = num_together or (_EXAMPLES_PER_TASK if num_threads else 0)
    groups = ([first, *islice(requests, max(group_size // len(first.indices) - 1, 0))] for first in requests)
    if not num_threads:
        yield from chain.from_iterable(map(read_group, groups))
        return
    pending: deque[Future[list[tuple[int, Batch]]]] = deque()
    with ThreadPoolExecutor(num_threads, thread_name_prefix="batchwell") as pool:
        for group in groups:
            pending.append(pool.submit(read_group, group))
            if len(pending) > num_threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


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
