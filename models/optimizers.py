"""Optimizers that torch defines otherwise than the published recipes."""

from collections.abc import Callable
from typing import Any

import torch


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
