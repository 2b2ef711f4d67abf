"""Checks one slot's values for a whole batch, and joins them into tensors."""

import math
import reprlib
import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchwell import kernels
from batchwell.batch.containers import Ragged, Sparse
from batchwell.transforms.slot import Slot

Items: TypeAlias = Sequence[Any] | NDArray[Any]

_LISTS = frozenset((list, tuple))
_MAX_DEPTH = 64  # of a NumPy array
_MASK = "expected column numbers, got booleans. For a mask, pass its np.flatnonzero()."


def join_column(slot: Slot, column: Sequence[Any]) -> Tensor | Ragged | Sparse | list[str]:
    """Joins one value per sample. A ``ValueError`` shows a value that does not fit, but not whose it is."""
    if slot.kind == "text":
        return _texts(column)
    if kernels.enabled and slot.kind == "index" and slot.levels < 2:
        lists = column if slot.levels else [column]
        if joined := kernels.compiled.join_indices(lists, slot.dim or 0):
            numbers = np.frombuffer(joined, np.int64)
            indices = torch.from_numpy(numbers[len(lists) + 1 :])
            return Ragged(indices, (torch.from_numpy(numbers[: len(lists) + 1]),)) if slot.levels else indices
    items: Items = column
    offsets = []
    for level in range(slot.levels):
        expected = "a sequence of sequences" if level + 1 < slot.levels else "a sequence"
        items, starts = _unnest(items, slot, expected, matrices=level + 1 == slot.levels)
        offsets.append(starts)
    if slot.kind in ("sparse_binary", "sparse_float"):
        return _sparse(items, slot, tuple(offsets))
    values = _dense(items, slot) if slot.kind == "dense" else _indices(items, slot)
    return Ragged(values, tuple(offsets)) if offsets else values


def _texts(column: Sequence[Any]) -> list[str]:
    if set(map(type, column)) != {str}:
        for value in column:
            if not isinstance(value, str | Integral):
                raise _wrong_value("a string", value)
    return list(map(str, column))


def _dense(items: Items, slot: Slot) -> Tensor:
    shape = slot.item_shape
    if not isinstance(items, np.ndarray) and any(map(_is_scipy, set(map(type, items)))):
        items = [_scipy_rows(item, slot, single=True)[0] if _is_scipy(item) else item for item in items]
    numbers = _numbers(items, shape, f"numbers of shape {list(shape)}" if shape else "a single number")
    return _float32(numbers)


def _indices(items: Items, slot: Slot) -> Tensor:
    assert slot.dim is not None
    expected = f"a whole number from 0 to {slot.dim - 1}"
    numbers = None
    if slot.levels and isinstance(items, list) and items and type(items[0]) is int:
        # struct reads Python's integers four times as fast as NumPy, and refuses floats and strings.
        with suppress(struct.error, TypeError):
            numbers = np.frombuffer(bytearray(struct.Struct(f"{len(items)}q").pack(*items)), np.int64)
    if numbers is None:
        numbers = _numbers(items, (), expected)
    if numbers.dtype != np.int64 or (len(numbers) and numbers.view(np.uint64).max() >= slot.dim):
        numbers = numbers.astype(np.float64) if numbers.dtype.kind == "f" else numbers  # dim may overflow float16
        valid = (numbers >= 0) & (numbers < slot.dim)
        if numbers.dtype.kind == "f":
            valid &= numbers == np.floor(numbers)
        if not valid.all():
            raise _wrong_value(expected, numbers[valid.argmin()])
    return torch.from_numpy(numbers.astype(np.int64, copy=False))


def _sparse(rows: Items, slot: Slot, offsets: tuple[Tensor, ...]) -> Sparse:
    assert slot.dim is not None
    if slot.kind == "sparse_binary":
        columns, starts = _unnest(rows, slot, "a list of columns", rows=True)
        if isinstance(columns, list) and bool in set(map(type, columns)):
            raise ValueError(_MASK)
        return Sparse(_indices(columns, slot), None, starts, slot.dim, offsets)
    entries, starts = _unnest(rows, slot, "a list of (column, value) pairs", rows=True)
    pairs = _numbers(entries, (2,), "a (column, value) pair")
    return Sparse(_indices(pairs[:, 0].copy(), slot), _float32(pairs[:, 1].copy()), starts, slot.dim, offsets)


def _unnest(
    parts: Items, slot: Slot, expected: str, *, matrices: bool = False, rows: bool = False
) -> tuple[Items, Tensor]:
    """Removes one level of nesting. ``matrices`` or ``rows`` says what a SciPy object may stand for on this level."""
    types = set(map(type, parts))
    if not types <= _LISTS:
        parts = [_as_sequence(part, slot, expected, matrices, rows) for part in parts]
        types = {type(part) for part in parts if len(part)}
    starts = bytearray(struct.Struct(f"{len(parts) + 1}q").pack(0, *accumulate(map(len, parts))))
    offsets = torch.from_numpy(np.frombuffer(starts, np.int64))
    if types == {np.ndarray}:
        with suppress(ValueError, TypeError):  # arrays that do not match are taken apart, and checked item by item
            return np.concatenate([part for part in parts if len(part)]), offsets
    return reduce(list.__iadd__, parts, []), offsets


def _as_sequence(part: Any, slot: Slot, expected: str, matrices: bool, rows: bool) -> Items:
    if _is_scipy(part) and (rows or matrices) and slot.kind != "index":
        converted = _scipy_rows(part, slot, single=rows)
        return np.asarray(converted[0]) if rows else converted
    part = _from_tensor(part)
    if isinstance(part, np.ndarray) and part.ndim:
        if rows and part.dtype == bool:
            raise ValueError(_MASK)
        return np.asarray(part) if part.dtype != object else list(part)
    if isinstance(part, Sequence) and not isinstance(part, str | bytes):
        return list(part)
    raise _wrong_value(expected, part)


def _numbers(items: Items, shape: tuple[int, ...], expected: str) -> NDArray[Any]:
    """A new array ``[len(items), *shape]``."""
    if not len(items):
        return np.zeros((0, *shape))
    if not isinstance(items, np.ndarray) and any(issubclass(kind, Tensor) for kind in set(map(type, items))):
        items = [_from_tensor(item) for item in items]
    numbers = _as_array(items)
    if numbers is None or numbers.shape[1:] != shape:
        misfits = (item for item in items if (array := _as_array(item)) is None or array.shape != shape)
        raise _wrong_value(expected, next(misfits, items))
    return numbers


def _as_array(value: Any) -> NDArray[Any] | None:
    if _holds_text(value):  # NumPy would make every number a string as wide as the longest, gigabytes from one line
        return None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.dtype.kind in "biuf" else None


def _holds_text(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        types = set(map(type, level))
        if str in types or bytes in types:
            return True
        if types.isdisjoint(_LISTS):
            break
        level = reduce(list.__iadd__, (part for part in level if type(part) in _LISTS), [])
    return False


def _float32(numbers: NDArray[Any]) -> Tensor:
    try:
        with np.errstate(over="raise"):
            return torch.from_numpy(numbers.astype(np.float32, order="C", copy=False))
    except FloatingPointError:
        raise _wrong_value("a number that fits float32", max(numbers[np.isfinite(numbers)], key=abs)) from None


def _from_tensor(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def _is_scipy(value: Any) -> bool:
    return hasattr(value, "tocsr")


def _scipy_rows(matrix: Any, slot: Slot, *, single: bool) -> Items:
    width = math.prod(slot.item_shape)
    if matrix.shape[-1] != width or (single and math.prod(matrix.shape[:-1]) != 1):
        raise ValueError(
            f"expected {'one row' if single else 'rows'} of width {width}, got shape {list(matrix.shape)}."
        )
    matrix = matrix.reshape(-1, width).tocsr()
    if slot.kind == "dense":
        return np.asarray(matrix.toarray())
    if slot.kind == "sparse_binary" and (matrix.data != 1).any():
        raise _wrong_value("only ones in a sparse_binary row", matrix.data[matrix.data != 1][0])
    entries = matrix.indices if slot.kind == "sparse_binary" else np.column_stack([matrix.indices, matrix.data])
    return [entries[start:stop] for start, stop in pairwise(matrix.indptr)]


def _wrong_value(expected: str, value: Any) -> ValueError:
    array = _as_array(value)
    shape = f" of shape {list(array.shape)}" if array is not None and array.ndim else ""
    shown = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return ValueError(f"expected {expected}, got {reprlib.repr(shown)}{shape}.")
