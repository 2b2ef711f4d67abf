"""Laying images out in a grid."""

import math

from torch import Tensor


def image_grid(images: Tensor, columns: int) -> Tensor:
    """Images `[B, ...]` with values in [0, 1] as one RGB picture, `[3, H, W]`. Flat images are folded if square."""
    from torchvision.utils import make_grid

    images = images.detach().float().cpu()
    if images.ndim == 2:
        side = math.isqrt(images.shape[1])
        images = images.unflatten(1, (side if side**2 == images.shape[1] else 1, -1))
    if images.ndim != 4 or images.shape[1] != 3:
        images = images.reshape(len(images), 1, -1, images.shape[-1])
    grid: Tensor = make_grid(images.clamp(0, 1), nrow=columns, pad_value=0.25)
    return grid
