"""Index arithmetic on the offsets of ragged batches. Only ``nest`` and ``select_rows`` may wait for the device."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchwell.batch.devices import move_with_copy, on_host, on_host_if_known

Integers: TypeAlias = Tensor | NDArray[Any] | Sequence[int]
Array: TypeAlias = NDArray[np.int64]
Offsets: TypeAlias = tuple[Tensor, ...]


@on_host_if_known
def offsets_of(lengths: Tensor) -> Tensor:
    """Where each sequence starts, and where the last ends."""
    return torch.nn.functional.pad(lengths.long().cumsum(0), (1, 0))


@on_host_if_known
def lengths_of(offsets: Tensor) -> Tensor:
    """The reverse. On the CPU, NumPy takes a fraction of the time of torch's `diff`."""
    if offsets.is_cpu and not torch.compiler.is_compiling():
        borders = offsets.numpy()
        return torch.from_numpy(borders[1:] - borders[:-1])
    return offsets.diff()


def longest_length(offsets: Tensor) -> int:
    """The greatest length, or 0 if there is no sequence."""
    if torch.compiler.is_compiling():
        return int(offsets.diff().max()) if len(offsets) > 1 else 0
    borders = on_host(offsets).numpy()
    return int((borders[1:] - borders[:-1]).max(initial=0))


def array_offsets(lengths: NDArray[Any] | Sequence[int]) -> Array:
    """`offsets_of` in NumPy, for readers."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def check_level(offsets: Offsets, level: int) -> None:
    """Refuses a level that the offsets do not have."""
    if not -len(offsets) <= level < len(offsets):
        raise ValueError(f"There is no level {level} in sequences of {len(offsets)} level(s).")


def offsets_at(offsets: Offsets, level: int) -> Tensor:
    """Where each sequence of a level starts, counted in innermost items."""
    check_level(offsets, level)
    starts, *inner = offsets[level:]
    for deeper in inner:
        starts = deeper[starts]
    return starts


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """A boolean ``[..., size]`` that is true on the first ``lengths`` places."""
    # torch would wake its threads for a large mask, and they then spin on the readers' cores.
    if lengths.is_cpu and not torch.compiler.is_exporting():
        return torch.from_numpy(np.arange(size) < lengths.numpy()[..., None])
    return torch.arange(size, device=lengths.device) < lengths.unsqueeze(-1)


def expand_to_ndim(tensor: Tensor, ndim: int) -> Tensor:
    """A view with trailing axes of size 1, so that a mask or a value for each row broadcasts over the rows' items."""
    return tensor.view(*tensor.shape, *[1] * (ndim - tensor.ndim))


def row_owners(offsets: Tensor, num_rows: int) -> Tensor:
    """The sequence that each row belongs to."""
    return torch.repeat_interleave(offsets.diff(), output_size=num_rows)


def locate_rows(offsets: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    """Each row's sequence, and its step within that sequence."""
    owners = row_owners(offsets, num_rows)
    return owners, torch.arange(num_rows, device=offsets.device) - offsets[owners]


def rank_by_length(offsets: Tensor) -> Tensor:
    """The sequences from longest to shortest; ties keep their order."""
    return offsets.diff().argsort(descending=True, stable=True)


def step_sizes(lengths: Tensor) -> Tensor:
    """How many sequences still run at each step, from lengths on the CPU."""
    return lengths.bincount().flip(0).cumsum(0).flip(0)[1:]


def time_major_rows(offsets: Tensor, num_rows: int, ranks: Tensor) -> Tensor:
    """The rows in the order of a ``PackedSequence``: by step, then by the rank of their sequence."""
    owners, steps = locate_rows(offsets, num_rows)
    return (steps * len(ranks) + ranks[owners]).argsort()


def nest(items: list[Any], offsets: Offsets) -> list[Any]:
    """Groups a flat list into one level of lists for each level of offsets."""
    for level in reversed(offsets):
        items = [items[start:stop] for start, stop in pairwise(level.tolist())]
    return items


def ranges_end_to_end(starts: Array, stops: Array) -> tuple[Array, Array]:
    """Every position from each start up to its stop, and the offsets of the ranges among those positions."""
    lengths = stops - starts
    offsets = array_offsets(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1]), offsets


def gather_rows(offsets: Sequence[Array], examples: Array) -> tuple[Array, Offsets]:
    """The innermost rows of some examples, and the offsets of a batch of them."""
    rows, gathered = examples, []
    for level in offsets:
        rows, level = ranges_end_to_end(level[rows], level[rows + 1])
        gathered.append(torch.from_numpy(level))
    return rows, tuple(gathered)


def select_rows(offsets: Offsets, indices: Integers | slice) -> tuple[Tensor, Offsets]:
    """The same for offsets on any device, and examples chosen by position, slice or boolean mask."""
    device, examples = offsets[0].device, torch.arange(len(offsets[0]) - 1)
    if isinstance(indices, Tensor):
        examples = examples[on_host(indices)]
    elif isinstance(indices, slice):
        examples = examples[indices]
    else:
        examples = examples[np.asarray(indices).tolist()]
    rows, selected = gather_rows([on_host(level).numpy() for level in offsets], examples.reshape(-1).numpy())
    return move_with_copy(torch.from_numpy(rows), device), tuple(move_with_copy(level, device) for level in selected)


@on_host_if_known
def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, whose gradient needs no sorting."""
    return values.index_select(0, rows)
