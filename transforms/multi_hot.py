"""Turns lists of class numbers into vectors of 0 and 1."""

import numpy as np
import torch
from torch import Tensor

from batchwell.batch.containers import Batch, Ragged
from batchwell.batch.offsets import row_owners
from batchwell.batch.rows import zeros
from batchwell.errors.arguments import whole_number
from batchwell.transforms.compose import BatchTransform


class MultiHot(BatchTransform):
    """Replaces ragged class numbers by float32 `[B, num_classes]`, with 1 at each of an example's classes.

    Args:
        num_classes: The width of the result. On the CPU, a class outside it is refused; on a GPU, checking would mean
            waiting for the device, which asserts the range itself.
        field: The field that holds the classes.
    """

    def __init__(self, num_classes: int = 3862, field: str = "labels") -> None:
        self.num_classes = whole_number("num_classes", num_classes)
        self.field = field

    def __call__(self, batch: Batch) -> Batch:
        labels = batch.get(self.field)
        if not isinstance(labels, Ragged) or len(labels.offsets) != 1 or labels.values.ndim != 1:
            raise ValueError(f"MultiHot needs {self.field!r} as a Ragged with one list of classes per example.")
        if labels.values.is_floating_point() and len(labels.values):
            raise TypeError(f"MultiHot needs whole class numbers, but {self.field!r} is {labels.values.dtype}.")
        classes, (offsets,) = labels.values.long(), labels.offsets
        hot = self._on_cpu(classes, offsets) if classes.is_cpu else self._on_device(classes, offsets)
        return batch | {self.field: hot}

    def _on_cpu(self, classes: Tensor, offsets: Tensor) -> Tensor:
        columns, borders = classes.numpy(), offsets.numpy()
        if columns.view(np.uint64).max(initial=0) >= self.num_classes:
            wrong = columns[(columns < 0) | (columns >= self.num_classes)]
            raise ValueError(f"{self.field!r} holds class {wrong[0]}; expected 0 to {self.num_classes - 1}.")
        hot = zeros((len(borders) - 1, self.num_classes), np.float32)
        hot.numpy()[np.arange(len(borders) - 1).repeat(borders[1:] - borders[:-1]), columns] = 1
        return hot

    def _on_device(self, classes: Tensor, offsets: Tensor) -> Tensor:
        hot = classes.new_zeros((len(offsets) - 1, self.num_classes), dtype=torch.float32)
        places = row_owners(offsets, len(classes)) * self.num_classes + classes
        # A wrong class goes past the end, where it trips the kernel's assertion, and not into a neighbour's row.
        hot.view(-1).scatter_(0, places.where((classes >= 0) & (classes < self.num_classes), hot.numel()), 1.0)
        return hot
