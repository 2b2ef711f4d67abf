"""The base class of the metrics."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics import Metric


class CountingMetric(Metric):
    """A metric that counts in whole numbers, which add up alike in any order and on any number of ranks."""

    is_differentiable = False
    full_state_update = False

    def reset(self) -> None:
        # Counters made in `validate` would be inference tensors, which a later `fit` could not add to.
        with torch.inference_mode(False):
            super().reset()

    def _add_counters(self, **shapes: tuple[int, ...]) -> None:
        for name, shape in shapes.items():
            self.add_state(name, torch.zeros(shape, dtype=torch.int64), dist_reduce_fx="sum")


def joined_state(state: list[Tensor] | Tensor, *row_shape: int) -> NDArray[np.int64]:
    """A new array of all rows of a state, which is a list of parts until the ranks have joined it."""
    parts = state if isinstance(state, list) else [state]
    return np.concatenate([np.empty((0, *row_shape), np.int64), *(part.numpy(force=True) for part in parts)])
