"""Masks bands of frequency and spans of time, for training."""

import torch
from torch import Tensor

from batchwell.batch.containers import Batch
from batchwell.batch.devices import move
from batchwell.batch.frames import Frames
from batchwell.transforms.compose import RandomTransform
from batchwell.transforms.noise import Noise


class SpecAugment(RandomTransform):
    """Zeroes random bands and spans of each utterance (Park et al. 2019, without time warping).

    Zero is the mean of normalised features. A band covers the same bins of the features and of their deltas.

    Args:
        num_bands: The number of frequency masks.
        max_bins: The widest of them.
        num_spans: The number of time masks.
        max_frames: The longest of them.
        max_share: The greatest share of an utterance that one time mask may cover.
        num_bins: The width of a frame without its deltas, energy included.
        field: The features.
    """

    def __init__(
        self,
        *,
        num_bands: int = 2,
        max_bins: int = 7,
        num_spans: int = 2,
        max_frames: int = 10,
        max_share: float = 0.2,
        num_bins: int = 41,
        field: str = "features",
    ) -> None:
        if (
            min(num_bands, max_bins, num_spans, max_frames) < 0
            or not 0 <= max_share <= 1
            or num_bins < max(max_bins, 1)
        ):
            raise ValueError("SpecAugment needs sizes from 0, max_share from 0 to 1, and max_bins at most num_bins.")
        self.num_bands, self.max_bins, self.num_bins = num_bands, max_bins, num_bins
        self.num_spans, self.max_frames, self.max_share = num_spans, max_frames, max_share
        self.field = field

    def __call__(self, batch: Batch, noise: Noise) -> Batch:
        frames = Frames(batch, self.field)
        values, lengths = frames.values, frames.lengths[:, None]
        if values.ndim < 2 or values.shape[-1] % self.num_bins:
            raise ValueError(
                f"SpecAugment has num_bins={self.num_bins}, which does not divide the frames of {self.field!r}, of "
                f"shape {list(values.shape[1:])}. Set it to the width of a frame without its deltas."
            )
        draws = move(noise.uniform(2 * (self.num_bands + self.num_spans)), values.device)
        band_draws, span_draws = draws.split([2 * self.num_bands, 2 * self.num_spans], dim=1)
        owners, steps = frames.locate()

        bins = torch.arange(values.shape[-1], device=values.device)[:, None] % self.num_bins
        first, stop = _intervals(band_draws, self.max_bins, self.num_bins)
        in_band = ((bins >= first[:, None]) & (bins < stop[:, None])).any(2)
        first, stop = _intervals(span_draws, (lengths * self.max_share).long().clamp(max=self.max_frames), lengths)
        in_span = ((steps[:, None] >= first[owners]) & (steps[:, None] < stop[owners])).any(1, keepdim=True)

        masked = in_band[owners] | in_span
        return frames.replace(values.masked_fill(masked.view(len(values), *[1] * (values.ndim - 2), len(bins)), 0))


def _intervals(draws: Tensor, widest: Tensor | int, size: Tensor | int) -> tuple[Tensor, Tensor]:
    widths = (draws[:, ::2] * (widest + 1)).long()
    starts = (draws[:, 1::2] * (size - widths + 1)).long()
    return starts, starts + widths
