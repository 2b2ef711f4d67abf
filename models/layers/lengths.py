"""Checks, ranks and compares the sequences that layers are given."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batchwell.batch.containers import Ragged
from batchwell.batch.offsets import Offsets, check_level, rank_by_length


class RankTable(NamedTuple):
    """Sequences from longest to shortest: their positions in the batch, and their lengths."""

    indices: Tensor
    lengths: Tensor


def require_ragged(sequences: object, width: int | None = None) -> None:
    """Refuses anything but a ``Ragged`` and, given a width, any values but ``[N, width]``."""
    if not isinstance(sequences, Ragged):
        raise TypeError(
            f"This layer takes a Ragged, got a {type(sequences).__name__}. "
            "Ask the datamodule for pad=False, or use Ragged.from_padded."
        )
    if width is not None and sequences.values.shape[1:] != (width,):
        raise ValueError(f"This layer takes values [N, {width}], got {list(sequences.values.shape)}.")


def rank_table(sequences: Ragged, level: int = 0) -> RankTable:
    """Ranks the sequences of a level by falling length; ties keep their order.

    On the outer of two levels, the length is the number of sub-sequences.
    """
    check_level(sequences.offsets, level)
    indices = rank_by_length(sequences.offsets[level])
    return RankTable(indices, sequences.offsets[level].diff()[indices])


def shared_offsets(inputs: Sequence[Tensor | Ragged]) -> Offsets:
    """The offsets that ragged inputs have in common, or ``()`` if all inputs are tensors."""
    first, *others = [tuple(part.offsets) if isinstance(part, Ragged) else () for part in inputs]
    problem = "The inputs must all be tensors, or all be ragged with the same lengths."
    for offsets in others:
        if [level.shape for level in offsets] != [level.shape for level in first]:
            raise ValueError(problem)
        for ours, theirs in zip(first, offsets, strict=True):
            if not ours.is_cpu:  # the device makes the check itself, so that nothing waits for it
                torch._assert_async((ours == theirs).all(), problem)
            elif not torch.equal(ours, theirs):
                raise ValueError(f"{problem} Got {ours.diff()} and {theirs.diff()}.")
    return first
