"""Transforms of grey images."""

from functools import lru_cache
from typing import Literal, get_args

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from batchwell.batch.containers import Batch, get_field
from batchwell.errors.arguments import one_of
from batchwell.transforms.compose import RandomTransform
from batchwell.transforms.noise import Noise

Binarization = Literal["dynamic", "threshold", "none"]

_ROUNDING_ERROR = 1e-5


class Binarize(RandomTransform):
    """Turns grey images, as bytes or as floats in [0, 1], into float32 zeros and ones.

    Args:
        mode: `dynamic` turns each pixel on with its grey value as the probability. `threshold` turns on
            those above one half. `none` only scales the grey values to [0, 1].
        field: The images, `[B, ...]`.
    """

    def __init__(self, mode: Binarization = "dynamic", field: str = "image") -> None:
        self.mode = one_of("The binarization", mode, get_args(Binarization))
        self.field = field

    def __call__(self, batch: Batch, noise: Noise) -> Batch:
        images = get_field(batch, self.field)
        if self.mode == "none" or images.dtype == torch.bool:
            return {**batch, self.field: unit_grey(images)}
        is_bytes = images.dtype == torch.uint8
        grey = images.numpy(force=True) if is_bytes else self._scaled_to_255(images)
        if self.mode == "threshold":
            is_on = grey > 127.5
        elif is_bytes:
            is_on = _one_to_255(noise, grey[0].size).reshape(grey.shape) <= grey
        else:
            # A fraction on top of the same draw gives floats their finer steps, and a byte's value the same pixel.
            draws = _one_to_255(noise, grey[0].size).reshape(grey.shape)
            is_on = grey - (draws - 1) > noise.uniform(grey[0].size).numpy().reshape(grey.shape)
        binary = torch.from_numpy(is_on.view(np.uint8).astype(np.float32))
        return {**batch, self.field: binary if images.is_cpu else binary.to(images.device)}

    def _scaled_to_255(self, images: Tensor) -> NDArray[np.float32]:
        grey: NDArray[np.float32] = images.float().numpy(force=True)
        low, high = grey.min(), grey.max()
        if not (low > -_ROUNDING_ERROR and high < 1 + _ROUNDING_ERROR):
            raise ValueError(
                f"Binarize needs bytes or grey values in [0, 1], but {self.field!r} runs from {low:g} to {high:g}. "
                "A step that normalises belongs in device_transforms, which run after the binarization."
            )
        return grey * 255


def unit_grey(images: Tensor) -> Tensor:
    """Grey values as float32 in [0, 1]."""
    return images / 255 if images.dtype == torch.uint8 else images.float()


def _one_to_255(noise: Noise, count: int) -> NDArray[np.uint8]:
    """Uniform draws from 1 to 255, `[B, count]`, so that `draw <= grey` has the chance `grey / 255`.

    This is tabulation hashing. Each example's seed picks a window in each of two tables of random values,
    and the windows are added modulo 255. That is five times as fast as hashing a word for each pixel.
    """
    starts = noise.seeds().view(np.uint16)
    first_table, second_table = _windows(count)
    draws: NDArray[np.uint8] = first_table[starts[0::4]]
    second = second_table[starts[1::4]]
    draws += second
    draws += (draws < second).view(np.uint8)  # adding the carry back in makes the sum modulo 255
    return draws


@lru_cache(maxsize=8)
def _windows(count: int) -> NDArray[np.uint8]:
    tables = Noise(torch.arange(2), ("Binarize",)).words(2**16 + count) % 255 + 1
    return sliding_window_view(tables.astype(np.uint8), count, axis=1)
