"""Comparing batches and examples. Each function raises an AssertionError that says where they differ."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchwell.batch.containers import Batch, Ragged, Sparse
from batchwell.batch.frames import without_padding
from batchwell.transforms.images import unit_grey


def require(condition: object, problem: str) -> None:
    """Like `assert`, but also under `python -O`."""
    if not condition:
        raise AssertionError(problem)


def require_equal(found: Any, expected: Any, place: str, *, tolerance: float = 0.0) -> None:
    """Requires the same structure and values."""
    if isinstance(expected, Mapping) and isinstance(found, Mapping):
        require(found.keys() == expected.keys(), f"{place} has {list(found)}, not {list(expected)}")
        for name in expected:
            require_equal(found[name], expected[name], f"{place}, {name!r}", tolerance=tolerance)
    elif isinstance(expected, list | tuple) and isinstance(found, list | tuple):
        require(len(found) == len(expected), f"{place} has {len(found)} items, not {len(expected)}")
        for number, (one, other) in enumerate(zip(found, expected, strict=True)):
            require_equal(one, other, f"{place}, item {number}", tolerance=tolerance)
    elif isinstance(expected, np.ndarray) and expected.dtype.kind not in "biuf":
        require_equal(np.asarray(found).tolist(), expected.tolist(), place)
    elif isinstance(expected, Tensor | np.ndarray):
        one, other = torch.as_tensor(found), torch.as_tensor(expected)
        layouts = [f"{each.dtype} {list(each.shape)}" for each in (one, other)]
        require(layouts[0] == layouts[1], f"{place} is {layouts[0]}, not {layouts[1]}")
        margin = tolerance if other.is_floating_point() else 0.0
        require(torch.allclose(one, other, margin, margin, equal_nan=True), f"{place} has other values")
    else:
        both_nan = found != found and expected != expected
        require(found == expected or both_nan, f"{place} is {found!r:.80}, not {expected!r:.80}")


def examples_of(batch: Batch) -> list[dict[str, Any]]:
    """Each example of a batch, without the padding that its lengths or masks declare."""
    padded = [
        name for name in batch if f"{name}_lengths" in batch or _is_padding_mask(batch.get(f"{name}_mask"), batch[name])
    ]
    declared = {f"{name}_{end}" for name in padded for end in ("lengths", "mask")}
    fields = {
        name: without_padding(batch, name) if name in padded else batch[name] for name in batch if name not in declared
    }
    columns = [field.to_list() if isinstance(field, Ragged | Sparse) else field for field in fields.values()]
    return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]


def require_same_example(in_batch: Mapping[str, Any], alone: Mapping[str, Any], place: str) -> None:
    """Requires that an example is the same in a batch as alone, where bytes may have become grey values."""
    expected = {
        name: value for name, value in alone.items() if name in in_batch or not name.endswith(("_lengths", "_mask"))
    }
    found = dict(in_batch)
    for name in found.keys() & expected.keys():
        if getattr(found[name], "dtype", None) in (torch.uint8, torch.bool) and _is_float(expected[name]):
            found[name] = unit_grey(found[name])
    require_equal(found, expected, place, tolerance=1e-5)  # arithmetic may round by the batch's shape


def require_same_corner(batch: Batch, singles: Sequence[Batch], place: str) -> None:
    """The same for finished batches, whose tensors may be padded along any axis, or no longer be batch-first."""
    rows = batch["index"].tolist()
    for single in singles:
        row = rows.index(index := int(single["index"][0]))
        for name, alone in single.items():
            together = batch[name]
            if isinstance(alone, Ragged | Sparse):
                together, alone = together.to_list()[row], alone.to_list()[0]
            elif isinstance(alone, Tensor) and alone.shape[:1] == (1,) and len(together) == len(rows):
                together, alone = together[row][tuple(map(slice, alone.shape[1:]))], alone[0]
            else:
                continue
            require_equal(together, alone, f"{place}, example {index}, {name!r}", tolerance=1e-5)


def _is_padding_mask(mask: object, field: object) -> bool:
    """Whether it is true on the start of each row and false after, unlike a mask that is part of the data."""
    if not (isinstance(mask, Tensor) and isinstance(field, Tensor) and mask.dtype == torch.bool and mask.ndim == 2):
        return False
    return field.shape[:2] == mask.shape and bool((mask[:, :-1] >= mask[:, 1:]).all())


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
