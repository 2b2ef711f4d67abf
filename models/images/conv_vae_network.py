"""The encoder, decoder and prior of `ConvVAE`.

The first two work on a grid of 4 x 4 patches, with the channels last. That is what makes them cheap on a CPU.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

PATCH = 4
NECK = 16  # channels beside the linear layers, which would otherwise hold most of the weights
FLOW_WIDTH = 128


class Patches:
    """Cuts images of one shape into patches, `[B, rows, columns, pixels]`, with zeros beyond their edges."""

    def __init__(self, image_shape: Sequence[int]) -> None:
        self.image_shape = list(image_shape)
        self.channels, self.height, self.width = [1, *image_shape][-3:]
        self.shape = (math.ceil(self.height / PATCH), math.ceil(self.width / PATCH), self.channels * PATCH**2)
        self.num_padded = math.prod(self.shape) - math.prod(image_shape)

    def cut(self, images: Tensor) -> Tensor:
        planes = images.reshape(-1, self.channels, self.height, self.width)
        padded = functional.pad(planes, (0, -self.width % PATCH, 0, -self.height % PATCH))
        return functional.pixel_unshuffle(padded, PATCH).permute(0, 2, 3, 1).contiguous()

    def join(self, patches: Tensor) -> Tensor:
        padded = functional.pixel_shuffle(patches.permute(0, 3, 1, 2), PATCH)
        return padded[..., : self.height, : self.width].reshape(-1, *self.image_shape)


class Encoder(nn.Module):
    """From patches to the mean and the logarithm of the standard deviation of q(z | x)."""

    centre: Tensor

    def __init__(self, grid: Sequence[int], channels: int, depth: int, hidden_size: int, latent_size: int) -> None:
        super().__init__()
        rows, columns, pixels = grid
        self.register_buffer("centre", torch.zeros(*grid))
        self.convolutions = _Convolutions(
            nn.Conv2d(pixels, channels, 3, padding=1), depth, nn.Conv2d(channels, NECK, 1)
        )
        self.linear = _two_layers(rows * columns * NECK, hidden_size, 2 * latent_size)

    def forward(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.linear(self.convolutions(patches - self.centre).flatten(1)).chunk(2, dim=-1)
        return mean, log_std - 1  # a narrow start lets the decoder see the means at once


class Decoder(nn.Module):
    """From latents `[N, latent size]` to the logits of the patches."""

    offset: Tensor

    def __init__(self, grid: Sequence[int], channels: int, depth: int, hidden_size: int, latent_size: int) -> None:
        super().__init__()
        rows, columns, pixels = grid
        self.register_buffer("offset", torch.zeros(*grid))
        self.linear = _two_layers(latent_size, hidden_size, rows * columns * NECK)
        self.convolutions = _Convolutions(
            nn.Conv2d(NECK, channels, 1), depth, nn.Conv2d(channels, pixels, 3, padding=1)
        )

    def forward(self, latent: Tensor) -> Tensor:
        cells = self.linear(latent.to(self.offset.dtype)).unflatten(1, (*self.offset.shape[:2], NECK))
        logits: Tensor = self.convolutions(cells) + self.offset
        return logits


class _Convolutions(nn.Module):
    """Residual 3 x 3 convolutions between two others, on `[B, rows, columns, channels]`."""

    def __init__(self, first: nn.Conv2d, depth: int, last: nn.Conv2d) -> None:
        super().__init__()
        self.first, self.last = first, last
        self.residuals = nn.ModuleList(
            nn.Conv2d(last.in_channels, last.in_channels, 3, padding=1) for _ in range(depth)
        )

    def forward(self, cells: Tensor) -> Tensor:
        hidden = self.first(cells.permute(0, 3, 1, 2))
        for residual in self.residuals:
            hidden = residual(functional.silu(hidden)).add_(hidden)
        outputs: Tensor = self.last(functional.silu(hidden))
        return outputs.permute(0, 2, 3, 1)


def _two_layers(input_size: int, hidden_size: int, output_size: int) -> nn.Module:
    return nn.Sequential(nn.Linear(input_size, hidden_size), nn.SiLU(), nn.Linear(hidden_size, output_size))


class FlowPrior(nn.Module):
    """The masked autoregressive flow of Papamakarios, Pavlakou and Murray (2017), on `size` numbers.

    It starts as the standard normal, and stays that with no steps. A density takes one pass through each step, and a
    draw takes `size` passes.
    """

    def __init__(self, size: int, num_steps: int) -> None:
        super().__init__()
        self.steps = nn.ModuleList(_FlowStep(size) for _ in range(num_steps))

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


class _FlowStep(nn.Module):
    """Each unit's shift and log-scale, from the units before it."""

    def __init__(self, size: int) -> None:
        super().__init__()
        units, hidden = torch.arange(size), torch.arange(FLOW_WIDTH) % max(size - 1, 1)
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
