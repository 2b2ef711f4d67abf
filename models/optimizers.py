"""An optimizer and schedules that torch does not have in this form."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer

from batchwell.training.internals.queries import planned_epochs

log = logging.getLogger(__name__)

_WARM_UP_SHARE = 0.05


def epochs_to_zero(trainer: Trainer | None, schedule_epochs: int | None = None) -> float:
    """The length of a schedule that ends at a rate of 0: the given one, or else that of the Trainer's run."""
    planned = None if trainer is None else planned_epochs(trainer)
    if schedule_epochs is None:
        if planned is None:
            raise ValueError(
                "The learning rate falls to 0 at the end of training, which is not known. Set the Trainer's max_epochs "
                "or, for a loader with a length, max_steps; or set the model's schedule_epochs, if it has that option."
            )
        return planned
    if planned is not None and planned > schedule_epochs:
        log.warning(
            "The learning rate is 0 after epoch %d of %g. Set schedule_epochs to null to follow the run's length.",
            *(schedule_epochs, planned),
        )
    return schedule_epochs


def warm_cosine(step: int, total: float) -> float:
    """The share of the learning rate at a step: it rises briefly, and falls along a cosine to 0 at `total`."""
    return min((step + 1) / (_WARM_UP_SHARE * total), 1) * (1 + math.cos(math.pi * min(step / total, 1))) / 2


class RMSprop(torch.optim.RMSprop):
    """Paddle's centred RMSProp, with epsilon under the root.

    torch adds it after the root, which is NaN once a steady gradient rounds the variance below zero. The name and the
    state are torch's, so that checkpoints of either can be resumed.
    """

    def __init__(self, params: Any, lr: float) -> None:
        super().__init__(params, lr, alpha=0.95, eps=1e-6, centered=True)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weights in (each for each in group["params"] if each.grad is not None):
                    self._update(weights, group)
        return loss

    def _update(self, weights: torch.Tensor, group: dict[str, Any]) -> None:
        state, share = self.state[weights], 1 - group["alpha"]
        if not state:
            state.update(step=torch.zeros(()), square_avg=torch.zeros_like(weights), grad_avg=torch.zeros_like(weights))
        assert weights.grad is not None
        gradient = weights.grad.add(weights, alpha=group["weight_decay"])
        state["step"] += 1
        square, mean = state["square_avg"].lerp_(gradient.square(), share), state["grad_avg"].lerp_(gradient, share)
        deviation = square.addcmul(mean, mean, value=-1).clamp_(min=0).add_(group["eps"]).sqrt_()
        weights.addcdiv_(gradient, deviation, value=-group["lr"])
