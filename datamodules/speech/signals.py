"""The two ways in which a batch gets its sound: features from the cache, or samples from the audio files."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from batchwell.batch.containers import Ragged
from batchwell.batch.offsets import array_offsets
from batchwell.batch.rows import UNCHANGED, Conversion, gather_examples, gather_sequences
from batchwell.datamodules.loading.dataset import Indices
from batchwell.datamodules.speech.audio_source import AudioSource
from batchwell.datamodules.speech.signal_cache import Statistics, StoredSignals


class CachedFeatures:
    """Gathers frames, and normalises them by other statistics than they were stored with if need be."""

    field = "features"

    def __init__(self, stored: StoredSignals, at_speeds: Mapping[float, StoredSignals]) -> None:
        self.stored, self.starts = stored, array_offsets(stored.frame_counts)
        self._at_speeds = {speed: CachedFeatures(signals, {}) for speed, signals in at_speeds.items()}
        self._rescaling = UNCHANGED

    def normalize_by(self, statistics: Statistics | None) -> None:
        self._rescaling = _rescaling(self.stored.applied, statistics)
        for features in self._at_speeds.values():
            features.normalize_by(statistics)

    def read(self, indices: Indices) -> Ragged:
        return Ragged(*gather_examples(self.stored.features.array, [self.starts], indices, self._rescaling))

    def read_padded(self, indices: Indices, size: int) -> Tensor:
        starts, lengths = self.starts[indices], self.stored.frame_counts[indices]
        return gather_sequences(self.stored.features.array, starts, lengths, size=size, conversion=self._rescaling)

    def at_speed(self, speed: float, indices: Indices, plain: list[Tensor]) -> list[Tensor]:
        """Some utterances at another speed. `plain` is what `read` gave for them."""
        return self._at_speeds[speed].read(indices).to_list()


class Waveforms:
    """Decodes each batch's audio, so that the corpus is on disk only once."""

    field = "waveform"

    def __init__(self, stored: StoredSignals, source: AudioSource) -> None:
        self.stored, self.source = stored, source

    def normalize_by(self, statistics: Statistics | None) -> None:
        pass

    def read(self, indices: Indices) -> Ragged:
        counts = self.stored.sample_counts[indices]
        samples = list(map(self.source.samples, self.stored.rows[indices].tolist(), counts.tolist()))
        return Ragged(torch.from_numpy(np.concatenate(samples)), (torch.from_numpy(array_offsets(counts)),))

    def at_speed(self, speed: float, indices: Indices, plain: list[Tensor]) -> list[Tensor]:
        return [torch.from_numpy(self.source.front_end.at_speed(each.numpy(), speed).clip(-1, 1)) for each in plain]


def _rescaling(applied: Statistics | None, wanted: Statistics | None) -> Conversion:
    """What turns features normalised by `applied` into features normalised by `wanted`."""
    if wanted is None or wanted == applied:
        return UNCHANGED
    mean, std = np.array(wanted["mean"]), np.array(wanted["std"])
    if applied is not None:
        mean, std = (mean - applied["mean"]) / applied["std"], std / applied["std"]
    return Conversion.standardize(mean, std)
