"""Turns lists of class numbers into vectors of 0 and 1."""

import torch

from batchwell.batch import Batch, Ragged
from batchwell.buffers import recycled_empty
from batchwell.offsets import row_owners


class MultiHot:
    """Replaces ragged class numbers by float32 `[B, num_classes]`, with 1 at each of an example's classes.

    Args:
        num_classes: The width of the result. On the CPU, a class outside it is refused; on a GPU, checking would mean
            waiting for the device, which asserts the range itself.
        field: The field that holds the classes.
    """

    def __init__(self, num_classes: int = 3862, field: str = "labels") -> None:
        if num_classes < 1:
            raise ValueError(f"num_classes is {num_classes}; it must be at least 1.")
        self.num_classes = num_classes
        self.field = field

    def __call__(self, batch: Batch) -> Batch:
        labels = batch.get(self.field)
        if not isinstance(labels, Ragged) or len(labels.offsets) != 1 or labels.values.ndim != 1:
            raise ValueError(f"MultiHot needs {self.field!r} as a Ragged with one list of classes an example.")
        if labels.values.is_floating_point() and len(labels.values):
            raise TypeError(f"MultiHot needs whole class numbers, but {self.field!r} is {labels.values.dtype}.")
        classes, shape = labels.values.long(), (labels.batch_size, self.num_classes)
        if classes.is_cpu:
            numbers = classes.numpy()
            if len(wrong := numbers[(numbers < 0) | (numbers >= self.num_classes)]):
                raise ValueError(f"{self.field!r} holds class {wrong[0]}; expected 0 to {self.num_classes - 1}.")
            hot = recycled_empty(shape, torch.float32).zero_()
        else:
            hot = classes.new_zeros(shape, dtype=torch.float32)
        places = row_owners(labels.offsets[0], len(classes)) * self.num_classes + classes
        in_range = (classes >= 0) & (classes < self.num_classes)
        hot.view(-1).scatter_(0, places.where(in_range, hot.numel()), 1.0)
        return batch | {self.field: hot}
