"""Kaldi's log mel filterbank features, in torch."""

from functools import cache

import torch
from torch import Tensor

from batchwell.batch.containers import Batch, Ragged, get_field
from batchwell.batch.frames import constant
from batchwell.transforms.compose import BatchTransform

INT16_SCALE = 32768.0
PREEMPHASIS = 0.97
LOWEST_HZ = 20.0
FLOOR = torch.finfo(torch.float32).eps
# So many frames stay in a CPU's second-level cache through all the passes.
CPU_BLOCK_FRAMES = 512


class Fbank(BatchTransform):
    """Replaces ragged audio by ragged `features`: the raw log energy, then log mel bins from low to high.

    The values are those of Kaldi's `compute-fbank-feats` without dither. Only whole frames are kept.

    Args:
        num_bins: The number of mel bins, which reach from 20 Hz to half the sample rate.
        energy: Whether the frame's log energy comes first.
        sample_rate: The rate of the audio, in Hz.
        frame_ms: The length of a frame.
        hop_ms: The distance between frames.
        field: The audio: mono samples, as floats in [-1, 1] or as int16.
    """

    def __init__(
        self,
        num_bins: int = 40,
        *,
        energy: bool = True,
        sample_rate: int = 16_000,
        frame_ms: float = 25.0,
        hop_ms: float = 10.0,
        field: str = "audio",
    ) -> None:
        self.num_bins, self.energy, self.sample_rate, self.field = num_bins, energy, sample_rate, field
        self.frame_ms, self.hop_ms = frame_ms, hop_ms
        self.frame_size, self.hop_size = int(sample_rate * frame_ms / 1000), int(sample_rate * hop_ms / 1000)
        if num_bins < 1 or self.frame_size < 2 or self.hop_size < 1:
            raise ValueError(
                f"Fbank needs at least 1 bin, 2 samples per frame and 1 per hop, but got num_bins={num_bins}, "
                f"frame_ms={frame_ms} and hop_ms={hop_ms} at sample_rate={sample_rate}."
            )
        self.fft_size = 1 << (self.frame_size - 1).bit_length()
        if not _mel_weights(num_bins, self.fft_size, sample_rate).any(0).all():
            raise ValueError(
                f"With num_bins={num_bins}, some mel bins cover none of the {self.fft_size // 2} frequencies of a "
                "frame. Lower num_bins or raise frame_ms."
            )

    def __call__(self, batch: Batch) -> Batch:
        audio = get_field(batch, self.field)
        if not isinstance(audio, Ragged) or audio.values.ndim != 1 or len(audio.offsets) != 1:
            raise TypeError(f"Fbank needs {self.field!r} as a Ragged of mono samples, so it must come before Pad.")
        features = Ragged.from_list([self.compute(samples) for samples in audio.to_list()])
        return {**{name: value for name, value in batch.items() if name != self.field}, "features": features}

    def compute(self, samples: Tensor) -> Tensor:
        """The features of one recording, float32 `[T, energy + num_bins]`."""
        if samples.dtype != torch.int16 and not samples.is_floating_point():
            raise TypeError(f"Fbank takes floats in [-1, 1] or int16 samples, got {samples.dtype}.")
        scale = INT16_SCALE if samples.is_floating_point() else 1.0
        samples = samples.float()
        num_frames = max(0, (len(samples) - self.frame_size) // self.hop_size + 1)
        features = samples.new_empty(num_frames, self.energy + self.num_bins)
        block = CPU_BLOCK_FRAMES if samples.is_cpu else 64 * CPU_BLOCK_FRAMES
        for start in range(0, num_frames, block):
            first, span = start * self.hop_size, (block - 1) * self.hop_size + self.frame_size
            self._fill(features[start : start + block], samples[first : first + span])
        return features.mul_(scale**2).clamp_(min=FLOOR).log_()

    def _fill(self, energies: Tensor, samples: Tensor) -> None:
        size, hop = self.frame_size, self.hop_size
        frames = samples.unfold(0, size, hop)
        means = frames.mean(1, keepdim=True)
        work = samples.new_empty(len(frames), self.fft_size)
        if self.energy:
            energies[:, 0] = torch.linalg.vector_norm(torch.sub(frames, means, out=work[:, :size]), dim=1).square_()
        # Pre-emphasis is linear, so it can run once on the recording, not on each of the overlapping frames. A frame's
        # first sample would differ, but the window is zero there.
        emphasised = torch.sub(samples[1:], samples[:-1], alpha=PREEMPHASIS).unfold(0, size - 1, hop)
        torch.sub(emphasised, means, alpha=1 - PREEMPHASIS, out=work[:, 1:size])
        work[:, 0] = work[:, size:] = 0
        spectrum = torch.view_as_real(torch.fft.rfft(work.mul_(constant(_povey_window(size, self.fft_size), work))))
        weights = constant(_mel_weights(self.num_bins, self.fft_size, self.sample_rate), work)
        energies[:, int(self.energy) :] = torch.add(*spectrum.square_().unbind(2)) @ weights


@cache
def _povey_window(size: int, fft_size: int) -> Tensor:
    window = torch.hann_window(size, periodic=False, dtype=torch.float64).pow(0.85)
    return torch.nn.functional.pad(window, (0, fft_size - size)).float()


@cache
def _mel_weights(num_bins: int, fft_size: int, sample_rate: int) -> Tensor:
    """Triangles on the mel scale, `[frequencies, num_bins]`."""
    hertz = torch.arange(fft_size // 2 + 1, dtype=torch.float64) * sample_rate / fft_size
    mels, lowest = torch.log1p(hertz / 700), torch.log1p(hertz.new_tensor(LOWEST_HZ) / 700)
    places = (mels - lowest) / (mels[-1] - lowest) * (num_bins + 1)
    weights = (1 - (places[:, None] - torch.arange(1, num_bins + 1)).abs()).clamp(min=0)
    return weights.float()
