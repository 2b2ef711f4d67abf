"""The two ways in which a batch gets its sound: features from the cache, or samples from the audio files."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from batchwell.batch.containers import Ragged
from batchwell.batch.offsets import array_offsets
from batchwell.batch.rows import UNCHANGED
from batchwell.datamodules.loading.dataset import Indices
from batchwell.datamodules.speech.audio import Samples, read_clip
from batchwell.datamodules.speech.audio_source import AudioSource
from batchwell.datamodules.speech.listing import read_recordings
from batchwell.datamodules.speech.normalization import Statistics, rescaling
from batchwell.datamodules.speech.recording import Recording
from batchwell.datamodules.storage.columns import Padded
from batchwell.datamodules.storage.table import Table


class CachedFeatures:
    """Gathers frames, and normalises them by other statistics than they were stored with if need be."""

    field = "features"

    def __init__(self, signals: Table, at_speeds: Mapping[float, Table]) -> None:
        self._frames, self._applied = signals.columns["features"], signals.facts["applied"]
        self._at_speeds = {speed: table.columns["features"] for speed, table in at_speeds.items()}
        self._rescaling = UNCHANGED

    def normalize_by(self, statistics: Statistics | None) -> None:
        self._rescaling = rescaling(self._applied, statistics)  # all speeds are stored normalised alike

    def read(self, indices: Indices) -> Ragged:
        frames: Ragged = self._frames.read(indices, self._rescaling)
        return frames

    def read_padded(self, indices: Indices) -> Padded:
        return self._frames.read_padded(indices, self._rescaling)

    def at_speed(self, speed: float, indices: Indices, plain: list[Tensor]) -> list[Tensor]:
        """Some utterances at another speed. `plain` is what `read` gave for them."""
        return list(self._at_speeds[speed].read(indices, self._rescaling).to_list())


class Waveforms:
    """Decodes each batch's audio, so that the corpus is on disk only once."""

    field = "waveform"

    def __init__(self, signals: Table, source: AudioSource) -> None:
        self._listing, self._front_end = source.listing.select(signals.columns["row"].values), source.front_end
        self._sample_counts = signals.columns["num_samples"]

    def normalize_by(self, statistics: Statistics | None) -> None:
        pass

    def read(self, indices: Indices) -> Ragged:
        counts = self._sample_counts.values[indices]
        samples = list(map(self._decode, read_recordings(self._listing, indices), counts.tolist()))
        return Ragged(torch.from_numpy(np.concatenate(samples)), (torch.from_numpy(array_offsets(counts)),))

    def at_speed(self, speed: float, indices: Indices, plain: list[Tensor]) -> list[Tensor]:
        return [torch.from_numpy(self._front_end.at_speed(each.numpy(), speed).clip(-1, 1)) for each in plain]

    def _decode(self, recording: Recording, expected_count: int) -> Samples:
        samples, _ = read_clip(recording.clip, self._front_end.sample_rate)
        if len(samples) != expected_count:
            raise ValueError(
                f"{recording.place}: {recording.clip.path} gives {len(samples):,} samples, and gave {expected_count:,} "
                "when the data was prepared. Call prepare_data() and setup() again."
            )
        return samples.clip(-1, 1, out=samples)
