"""The memory of a batch on the host: used again once nothing refers to it, and page-locked on its way to a GPU."""

import math
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from numpy.typing import NDArray

_SMALLEST_BYTES = 1 << 20  # malloc recycles smaller blocks by itself
_IDLE_BLOCKS, _IDLE_BYTES = 4, 256 << 20  # of each size, whichever is more: threads read many small batches ahead

# Keyed by capacity. A deque's append and pop are atomic, so threads and finalizers need no lock.
_idle: dict[int, deque[NDArray[np.uint8]]] = {}
_pinning = ContextVar("pinning", default=False)


@contextmanager
def pinned_memory() -> Iterator[None]:
    """Has `recycled_empty` give page-locked memory on this thread, so that a batch needs no further copy for CUDA."""
    token = _pinning.set(True)
    try:
        yield
    finally:
        _pinning.reset(token)


def recycled_empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Like `torch.empty` on the CPU, but in memory that an earlier, dead tensor has already paged in.

    Faulting in fresh pages costs more than filling them. The memory returns to the pool only when the tensor and
    every view of it are gone, so a batch that is still held is never overwritten.
    """
    if _pinning.get():
        return torch.empty(tuple(shape), dtype=dtype, pin_memory=True)  # torch recycles these itself
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_BYTES:
        return torch.empty(tuple(shape), dtype=dtype)
    capacity = 1 << (size - 1).bit_length()  # pages beyond `size` cost nothing until they are touched
    idle = _idle.setdefault(capacity, deque(maxlen=max(_IDLE_BLOCKS, _IDLE_BYTES // capacity)))
    try:
        block = idle.pop()
    except IndexError:
        block = np.empty(capacity + 64, np.uint8)
        block = block[-block.ctypes.data % 64 :]  # vector stores are quickest from the start of a cache line
    lease = block[:size]
    weakref.finalize(lease, idle.append, block)
    return torch.from_numpy(lease).view(dtype).view(*shape)
