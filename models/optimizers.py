"""An optimizer and a schedule that torch does not have in this form."""

import math
from collections.abc import Callable
from typing import Any

import torch

_WARM_UP_SHARE = 0.05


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
