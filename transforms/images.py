"""Transforms of grey images."""

from typing import Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchwell.batch import Batch
from batchwell.transforms.compose import RandomTransform
from batchwell.transforms.noise import Noise

Binarization = Literal["dynamic", "threshold", "none"]

_WHITE = 2**16 - 1


class Binarize(RandomTransform):
    """Turns grey images, as bytes or as floats in [0, 1], into float32 zeros and ones.

    Args:
        mode: `dynamic` turns each pixel on with its grey value as the probability, to 1 part in 65,535.
            `threshold` turns on those above one half. `none` only scales the grey values to [0, 1].
        field: The images, `[B, ...]`.
    """

    def __init__(self, mode: Binarization = "dynamic", field: str = "image") -> None:
        if mode not in get_args(Binarization):
            raise ValueError(f"The binarization must be one of {', '.join(get_args(Binarization))}, but got {mode!r}.")
        self.mode = mode
        self.field = field

    def __call__(self, batch: Batch, noise: Noise) -> Batch:
        if self.field not in batch:
            raise ValueError(f"Binarize needs the field {self.field!r}, but the batch has {list(batch)}. Set field.")
        images = batch[self.field]
        if self.mode == "none" or images.dtype == torch.bool:
            return {**batch, self.field: unit_grey(images)}
        levels = self._levels(images)
        if self.mode == "threshold":
            is_on = levels > _WHITE // 2
        else:
            num_pixels = levels.shape[1]
            draws = noise.words((num_pixels + 1) // 2).view(np.uint16)[:, :num_pixels]
            draws -= draws == _WHITE  # no draw may reach white, or white could turn off
            is_on = draws < levels
        binary = torch.from_numpy(is_on.view(np.uint8).reshape(images.shape))
        return {**batch, self.field: binary.to(images.device).float()}

    def _levels(self, images: Tensor) -> NDArray[np.uint16]:
        """Grey values as 16-bit integers, `[B, pixels]`: short random words are twice as fast to draw."""
        if images.dtype == torch.uint8:
            return np.multiply(images.cpu().numpy().reshape(len(images), -1), 257, dtype=np.uint16)
        grey = images.detach().cpu().float().numpy().reshape(len(images), -1)
        low, high = grey.min(), grey.max()
        # Interpolation can overshoot by a rounding error, which is lost in the rounding here.
        if not (low > -0.5 / _WHITE and high < 1 + 0.5 / _WHITE):
            raise ValueError(
                f"Binarize needs bytes or grey values in [0, 1], but {self.field!r} runs from {low:g} to {high:g}. "
                "A step that normalises belongs in device_transforms, which run after the binarization."
            )
        return np.rint(grey * np.float32(_WHITE)).astype(np.uint16)


def unit_grey(images: Tensor) -> Tensor:
    """Grey values as float32 in [0, 1]."""
    return images / 255 if images.dtype == torch.uint8 else images.float()
