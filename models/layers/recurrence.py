"""Runs a user's step function along sequences."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from batchwell.batch.containers import Ragged
from batchwell.batch.devices import on_host
from batchwell.batch.offsets import rank_by_length, step_sizes, time_major_rows
from batchwell.models.layers.lengths import shared_offsets

Step = Callable[[Any, Any], tuple[Any, Any]]


def scan(step: Step, inputs: Any, memories: Any) -> tuple[Any, Any]:
    """Calls ``outputs, memories = step(inputs, memories)`` for each time step, on the sequences that still run.

    Inputs, memories and outputs may each be one value, or a tuple, list or dict of several. With ragged inputs the step
    sees the sequences from longest to shortest, so pass anything that belongs to an example as a memory. On a GPU,
    ragged inputs cost one wait for the device.

    Args:
        step: Takes ``[b, ...]`` slices of the inputs and memories, and returns outputs and new memories of ``b`` rows.
        inputs: Time-major tensors ``[T, B, ...]``, or ``Ragged`` values of equal lengths, scanned on their inner level.
        memories: The first states, one row per sequence.

    Returns:
        The outputs, in the form of the inputs, and each sequence's last memories. An empty sequence keeps its first.
    """
    leaves, structure = tree_flatten(inputs, is_leaf=lambda node: isinstance(node, Ragged))
    if not leaves:
        raise ValueError("scan needs at least one input.")
    offsets = shared_offsets(leaves)

    def run(values: list[Tensor], sizes: list[int], first: Any) -> tuple[Any, Any]:
        slices = zip(*(tensor.split(sizes) for tensor in values), strict=True)
        return _run(step, [structure.unflatten(parts) for parts in slices], sizes, first)

    if not offsets:
        if len({leaf.shape[:2] for leaf in leaves}) > 1 or leaves[0].ndim < 2 or not len(leaves[0]):
            shapes = [list(leaf.shape) for leaf in leaves]
            raise ValueError(f"scan takes tensors [T, B, ...] of one T above 0 and one B, got shapes {shapes}.")
        length, count = leaves[0].shape[:2]
        _check_rows("first memories", memories, count)
        outputs, last = run([leaf.flatten(0, 1) for leaf in leaves], [count] * length, memories)
        return tree_map(lambda output: output.unflatten(0, (length, count)), outputs), last

    _check_rows("first memories", memories, len(offsets[-1]) - 1)
    order = rank_by_length(offsets[-1])
    ranks = order.argsort()
    rows = time_major_rows(offsets[-1], len(leaves[0].values), ranks)
    # If every sequence is empty, a step on no rows still shows the outputs' shapes.
    sizes = step_sizes(on_host(offsets[-1]).diff()).tolist() or [0]
    ordered = tree_map(lambda memory: memory.index_select(0, order), memories)
    outputs, last = run([leaf.values.index_select(0, rows) for leaf in leaves], sizes, ordered)
    return (
        tree_map(lambda output: Ragged(torch.empty_like(output).index_copy_(0, rows, output), offsets), outputs),
        tree_map(lambda memory: memory.index_select(0, ranks), last),
    )


def _run(step: Step, inputs: list[Any], sizes: list[int], memories: Any) -> tuple[Any, Any]:
    outputs, finished = [], []
    running = None
    for slices, size in zip(inputs, sizes, strict=True):
        if size != running:
            finished.append(_rows(memories, slice(size, None)))
            memories, running = _rows(memories, slice(size)), size
        result = step(slices, memories)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(f"The step must return the pair (outputs, memories), got {type(result).__name__}.")
        _check_rows("step's outputs and memories", result, size)
        outputs.append(result[0])
        memories = result[1]
    return _join(outputs), _join([memories, *reversed(finished)])


def _rows(tree: Any, rows: slice) -> Any:
    return tree_map(lambda tensor: tensor[rows], tree)


def _join(trees: list[Any]) -> Any:
    return tree_map(lambda *parts: torch.cat(parts), *trees)


def _check_rows(what: str, tree: Any, count: int) -> None:
    for leaf in tree_flatten(tree)[0]:
        if not isinstance(leaf, Tensor) or leaf.shape[:1] != (count,):
            found = f"shape {list(leaf.shape)}" if isinstance(leaf, Tensor) else repr(leaf)
            raise ValueError(f"The {what} must be tensors with one row for each of {count} sequences, got {found}.")
