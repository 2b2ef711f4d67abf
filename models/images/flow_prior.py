"""A learned prior: the masked autoregressive flow of Papamakarios, Pavlakou and Murray (2017)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class FlowPrior(nn.Module):
    """A density on `size` numbers that starts as the standard normal, and stays that with no steps.

    A density takes one pass through each step, and a draw takes `size` passes.
    """

    def __init__(self, size: int, num_steps: int, hidden_size: int = 128) -> None:
        super().__init__()
        self.steps = nn.ModuleList(_Step(size, hidden_size) for _ in range(num_steps))

    def forward(self, latent: Tensor) -> Tensor:
        """The log-density over the last axis."""
        log_volume = latent.new_zeros(())
        for step in self.steps:
            shift, log_scale = step(latent)
            latent = ((latent - shift) * (-log_scale).exp()).flip(-1)
            log_volume = log_volume + log_scale.sum(-1)
        return -0.5 * (latent.square() + math.log(2 * math.pi)).sum(-1) - log_volume

    def sample(self, noise: Tensor) -> Tensor:
        """The latents that the flow maps to this standard normal noise."""
        latent = noise
        for step in reversed(self.steps):
            target, latent = latent.flip(-1), torch.zeros_like(latent)
            for known in range(1, latent.shape[-1] + 1):
                shift, log_scale = step(latent)
                latent = torch.cat([(shift + log_scale.exp() * target)[..., :known], latent[..., known:]], dim=-1)
        return latent


class _Step(nn.Module):
    """Each unit's shift and log-scale, from the units before it."""

    def __init__(self, size: int, hidden_size: int) -> None:
        super().__init__()
        units, hidden = torch.arange(size), torch.arange(hidden_size) % max(size - 1, 1)
        self.first = _MaskedLinear(hidden[:, None] >= units)
        self.second = _MaskedLinear(hidden[:, None] >= hidden)
        self.heads = _MaskedLinear(units.repeat(2)[:, None] > hidden)
        nn.init.zeros_(self.heads.weight)
        nn.init.zeros_(self.heads.bias)

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.first(latent.to(self.first.weight.dtype))
        hidden = hidden + self.second(functional.silu(hidden))
        shift, log_scale = self.heads(functional.silu(hidden)).to(latent.dtype).chunk(2, dim=-1)
        return shift, log_scale


class _MaskedLinear(nn.Linear):
    mask: Tensor

    def __init__(self, mask: Tensor) -> None:
        super().__init__(mask.shape[1], mask.shape[0])
        self.register_buffer("mask", mask.to(self.weight.dtype), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight * self.mask, self.bias)
