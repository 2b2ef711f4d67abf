"""The containers of a batch: sequences without padding, and sparse rows.

Both are named tuples of tensors, so workers, pinning and Lightning's moves and casts reach inside them unaided. The
``from_*`` methods check their input; the bare constructors trust it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Batch: TypeAlias = dict[str, Any]
Integers: TypeAlias = Tensor | np.ndarray[Any, Any] | Sequence[int]
Offsets: TypeAlias = tuple[Tensor, ...]


class Ragged(NamedTuple):
    """Sequences of unequal length, laid end to end.

    Attributes:
        values: The items of all sequences, ``[N, ...]``.
        offsets: One int64 tensor a level, outermost first, each running from 0 to the size of the next level.
    """

    values: Tensor
    offsets: Offsets

    @property
    def batch_size(self) -> int:
        """The number of examples. ``len()`` counts the tuple's fields instead."""
        return len(self.offsets[0]) - 1

    @property
    def lengths(self) -> Tensor:
        """Each example's number of items or, with two levels, of sub-sequences."""
        return self.offsets[0].diff()

    @classmethod
    def from_lengths(cls, values: Tensor | np.ndarray[Any, Any], *lengths: Integers) -> Ragged:
        """Cuts ``values`` into sequences, given the lengths of each level, outermost first."""
        if len(lengths) not in (1, 2):
            raise ValueError(f"Ragged takes one or two levels of lengths, got {len(lengths)}.")
        values = torch.as_tensor(values)
        levels = [torch.as_tensor(level) for level in lengths]
        for level, total in zip(levels, [*map(len, levels[1:]), len(values)], strict=True):
            if level.ndim != 1 or (len(level) and (level.is_floating_point() or level.min() < 0)):
                raise ValueError(f"Lengths must be a vector of whole numbers from 0, got {level}.")
            if level.sum() != total:
                raise ValueError(f"The lengths add up to {int(level.sum())}, but there are {total} items to divide.")
        return cls(values, tuple(_move(_offsets(level), values.device) for level in levels))

    @classmethod
    def from_list(cls, sequences: Sequence[Any], *, levels: int = 1, dtype: torch.dtype | None = None) -> Ragged:
        """Joins lists, arrays or tensors. With ``levels=2`` each example is a list of those."""
        lengths = [[len(sequence) for sequence in sequences]]
        for _ in range(levels - 1):
            sequences = list(chain.from_iterable(sequences))
            lengths.append([len(sequence) for sequence in sequences])
        # An empty list has no dtype or item shape of its own, so it must not decide them.
        parts = [sequence for sequence in sequences if len(sequence)] or sequences[:1] or [[]]
        return cls.from_lengths(torch.cat([torch.as_tensor(part, dtype=dtype) for part in parts]), *lengths)

    @classmethod
    def from_padded(cls, padded: Tensor, lengths: Integers) -> Ragged:
        """Strips ``[B, T, ...]`` of its padding, given lengths ``[B]`` or a boolean mask ``[B, T]``.

        A mask ``[B, S, T]`` gives two levels. It cannot tell trailing empty sub-sequences from padding, and drops them.
        """
        mask = torch.as_tensor(lengths)
        if mask.dtype != torch.bool:
            if mask.shape != padded.shape[:1] or (mask < 0).any() or (mask > padded.shape[1]).any():
                raise ValueError(f"Expected {len(padded)} lengths from 0 to {padded.shape[1]}, got {mask}.")
            mask = length_mask(mask, padded.shape[1])
        counts = [mask.sum(-1)]
        if mask.ndim == 3:
            present = counts[0].flip(1).cumsum(1).flip(1) > 0
            counts = [present.sum(1), counts[0][present]]
        return cls.from_lengths(padded[mask], *counts)

    @classmethod
    def from_packed(cls, packed: PackedSequence, like: Ragged | None = None) -> Ragged:
        """Unpacks sequences. ``like``, the batch that was packed, puts its empty sequences back."""
        if like is None:
            ranks = torch.arange(int(packed.batch_sizes[0]) if len(packed.batch_sizes) else 0)
            lengths = _move(torch.searchsorted(-packed.batch_sizes, -ranks), packed.data.device)
            if packed.sorted_indices is None:
                order, ranks = None, _move(ranks, lengths.device)
            else:
                order = ranks = packed.unsorted_indices  # type: ignore[assignment]
            like = cls(packed.data, (_offsets(lengths if order is None else lengths[order]),))
        else:
            ranks = like._ranks()
        values = torch.empty_like(packed.data).index_copy(0, like._time_major_rows(ranks), packed.data)
        return cls(values, like.offsets)

    def to_list(self) -> list[Any]:
        """One tensor an example or, with two levels, one list of tensors."""
        return _nest(list(self.values.split(self.offsets[-1].diff().tolist())), self.offsets[:-1])

    def longest(self) -> tuple[int, ...]:
        """The greatest length on each level, outermost first. On a GPU this waits for the device."""
        return tuple(int(level.diff().max()) if len(level) > 1 else 0 for level in self.offsets)

    def to_padded(self, fill: float = 0, sizes: Sequence[int] | None = None) -> tuple[Tensor, Tensor]:
        """Returns the values as ``[B, T, ...]`` and a mask ``[B, T]``; two levels give ``[B, S, T, ...]``.

        Args:
            fill: The value of the padding.
            sizes: ``(T,)`` or ``(S, T)``, by default ``longest()``. Longer sequences are cut.
        """
        sizes = self.longest() if sizes is None else sizes
        padded, mask = self.values, None
        for level, size in zip(reversed(self.offsets), reversed(sizes), strict=True):
            present = length_mask(level.diff(), size)
            padded = _pad(padded, level, present, fill)
            mask = present if mask is None else _pad(mask, level, present, False)
        assert mask is not None
        return padded, mask

    def to_packed(self) -> PackedSequence:
        """Packs the innermost sequences for PyTorch's recurrent layers, without the empty ones, which those refuse."""
        lengths = self.offsets[-1].diff().cpu()
        order = lengths[lengths > 0].argsort(descending=True, stable=True)
        batch_sizes = lengths.bincount().flip(0).cumsum(0).flip(0)[1:]
        data = self.values.index_select(0, self._time_major_rows(self._ranks()))
        return PackedSequence(data, batch_sizes, _move(order, data.device))

    def select(self, indices: Integers | slice) -> Ragged:
        """Picks, repeats or reorders examples, by position, slice or boolean mask."""
        rows, offsets = _select(self.offsets, indices)
        return Ragged(self.values.index_select(0, rows), offsets)

    def map(self, function: Callable[[Tensor], Tensor]) -> Ragged:
        """Applies a function or module that keeps the number of rows to the values."""
        values = function(self.values)
        if values.shape[:1] != self.values.shape[:1]:
            raise ValueError(f"The function must keep the {len(self.values)} rows, but gave {list(values.shape)}.")
        return Ragged(values, self.offsets)

    def to(self, device: torch.device | str) -> Ragged:
        """Moves the tensors to a device."""
        return Ragged(_move(self.values, device), tuple(_move(level, device) for level in self.offsets))

    def _ranks(self) -> Tensor:
        return self.offsets[-1].diff().argsort(descending=True, stable=True).argsort()

    def _time_major_rows(self, ranks: Tensor) -> Tensor:
        owners, steps = locate_rows(self.offsets[-1], len(self.values))
        return (steps * len(ranks) + ranks[owners]).argsort()


class Sparse(NamedTuple):
    """Sparse rows in the form that ``EmbeddingBag`` takes. Columns keep their order and their duplicates.

    Attributes:
        indices: The column of every entry, int64.
        weights: The value of every entry, or None if all are 1.
        row_offsets: Where each row starts in ``indices``, and where the last ends.
        num_columns: The width of a row.
        offsets: As in ``Ragged``, if the rows form sequences.
    """

    indices: Tensor
    weights: Tensor | None
    row_offsets: Tensor
    num_columns: int
    offsets: Offsets = ()

    @property
    def batch_size(self) -> int:
        """The number of examples."""
        return len(self._levels()[0]) - 1

    @property
    def lengths(self) -> Tensor:
        """The length of each example's sequence or, without sequences, its number of entries."""
        return self._levels()[0].diff()

    @classmethod
    def from_dense(cls, dense: Tensor | Ragged) -> Sparse:
        """Keeps the nonzero entries of a matrix, or of ragged rows."""
        matrix, offsets = dense if isinstance(dense, Ragged) else (dense, ())
        if matrix.ndim != 2:
            raise ValueError(f"Expected a matrix, got shape {list(matrix.shape)}.")
        kept = matrix != 0
        return cls(kept.nonzero()[:, 1], matrix[kept], _offsets(kept.sum(1)), matrix.shape[1], offsets)

    @classmethod
    def from_csr(cls, matrix: Tensor) -> Sparse:
        """Takes the rows of a ``torch.sparse_csr`` matrix."""
        return cls(matrix.col_indices().long(), matrix.values(), matrix.crow_indices().long(), matrix.shape[1])

    def to_list(self) -> list[Any]:
        """The examples as ``Collate`` takes them: a row is a list of columns, or of (column, value) pairs."""
        entries = self.indices.tolist()
        if self.weights is not None:
            entries = list(zip(entries, self.weights.tolist(), strict=True))
        return _nest(entries, self._levels())

    def to_dense(self) -> Tensor | Ragged:
        """The rows as a matrix, ragged if they form sequences. Duplicate columns add up."""
        positions, weights, shape = self._coordinates()
        matrix = weights.new_zeros(shape[0] * shape[1]).index_add(0, positions, weights).view(shape)
        return Ragged(matrix, self.offsets) if self.offsets else matrix

    def to_csr(self) -> Tensor:
        """All rows as a ``torch.sparse_csr`` matrix, whose columns are sorted and whose duplicates are added up."""
        positions, weights, shape = self._coordinates()
        coordinates = torch.stack([positions // shape[1], self.indices])
        return torch.sparse_coo_tensor(coordinates, weights, shape, check_invariants=True).coalesce().to_sparse_csr()

    def select(self, indices: Integers | slice) -> Sparse:
        """Picks, repeats or reorders examples, by position, slice or boolean mask."""
        entries, levels = _select(self._levels(), indices)
        weights = None if self.weights is None else self.weights[entries]
        return Sparse(self.indices[entries], weights, levels[-1], self.num_columns, levels[:-1])

    def map(self, function: Callable[[Tensor], Tensor]) -> Sparse:
        """Applies a function to the entries' values."""
        return self._replace(weights=Ragged(self._weights(), ()).map(function).values)

    def to(self, device: torch.device | str) -> Sparse:
        """Moves the tensors to a device."""
        indices, levels = Ragged(self.indices, self._levels()).to(device)
        weights = None if self.weights is None else _move(self.weights, device)
        return Sparse(indices, weights, levels[-1], self.num_columns, levels[:-1])

    def _levels(self) -> Offsets:
        return (*self.offsets, self.row_offsets)

    def _weights(self) -> Tensor:
        return torch.ones(len(self.indices), device=self.indices.device) if self.weights is None else self.weights

    def _coordinates(self) -> tuple[Tensor, Tensor, tuple[int, int]]:
        rows, _ = locate_rows(self.row_offsets, len(self.indices))
        return rows * self.num_columns + self.indices, self._weights(), (len(self.row_offsets) - 1, self.num_columns)


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """A boolean ``[..., size]`` that is true on the first ``lengths`` places."""
    return torch.arange(size, device=lengths.device) < lengths.unsqueeze(-1)


def locate_rows(offsets: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    """Each row's sequence and its step within it. Being told ``num_rows`` spares a wait for the device."""
    owners = torch.repeat_interleave(offsets.diff(), output_size=num_rows)
    return owners, torch.arange(num_rows, device=offsets.device) - offsets[owners]


def _offsets(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.long().cumsum(0), (1, 0))


def _move(tensor: Tensor, device: torch.device | str) -> Tensor:
    # Only a copy onto a CUDA device is safe to read before it has finished.
    return tensor.to(device, non_blocking=torch.device(device).type == "cuda")


def _nest(items: list[Any], offsets: Offsets) -> list[Any]:
    for level in reversed(offsets):
        items = [items[start:stop] for start, stop in pairwise(level.tolist())]
    return items


def _select(offsets: Offsets, indices: Integers | slice) -> tuple[Tensor, Offsets]:
    rows = torch.arange(len(offsets[0]) - 1, device=offsets[0].device)
    rows = rows[indices if isinstance(indices, slice | Tensor) else np.array(indices).tolist()].reshape(-1)
    selected = []
    for level in offsets:
        starts = level[rows]
        selected.append(_offsets(level[rows + 1] - starts))
        owners, steps = locate_rows(selected[-1], int(selected[-1][-1]))
        rows = starts[owners] + steps
    return rows, tuple(selected)


def _pad(values: Tensor, offsets: Tensor, mask: Tensor, fill: float) -> Tensor:
    shape = (*mask.shape, *values.shape[1:])
    if not len(values):
        return torch.cat([values, values.new_full((mask.numel(), *values.shape[1:]), fill)]).view(shape)
    rows = offsets[:-1, None] + torch.arange(mask.shape[1], device=offsets.device)
    padded = values.index_select(0, rows.clamp_(max=len(values) - 1).view(-1))
    if values.is_cpu and values.ndim > 1:
        # Touches the padding alone, where a mask would cost a second pass over everything.
        return padded.index_fill_(0, (~mask).view(-1).nonzero().view(-1), fill).view(shape)
    return padded.masked_fill_(~mask.view(-1, *[1] * (values.ndim - 1)), fill).view(shape)
