"""The base class of the metrics."""

import torch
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
