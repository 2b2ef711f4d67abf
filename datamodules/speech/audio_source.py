"""A split whose signals come from audio files, and whose transcripts from text."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from crc32c import crc32c

from batchwell.datamodules.loading.dataset import Indices
from batchwell.datamodules.speech.audio import clip_seconds, read_clip
from batchwell.datamodules.speech.front_end import FrontEnd
from batchwell.datamodules.speech.listing import audio_version, listing_origins, read_recordings
from batchwell.datamodules.speech.recording import Recording
from batchwell.datamodules.speech.source import Signal, Source, Transcript
from batchwell.datamodules.storage.table import Table
from batchwell.spelling import TextNormalization, Units, normalize_text, split_symbols

_LONGEST_UNLABELLED_END_S = 1  # the longest in NLTK's sample of TIMIT is 0.18 s
_LEFT_OUT = np.empty((0, 0), np.float32)


@dataclass
class AudioSource(Source):
    """Reads the recordings of a listing. `AudioDataModule` describes the options."""

    listing: Table
    front_end: FrontEnd
    units: Units
    text_normalization: TextNormalization
    min_seconds: float | None
    max_seconds: float | None

    def __len__(self) -> int:
        return len(self.listing)

    def signal_version(self, rows: range | None = None) -> Any:
        return [audio_version(self.listing, rows), self.front_end.options, self.min_seconds, self.max_seconds]

    def transcript_version(self) -> Any:
        return [self.listing.fingerprint, self.units, self.text_normalization]

    def origins(self) -> list[str]:
        return listing_origins(self.listing)

    def locate(self, symbol: str) -> str | None:
        return next((each.place for each in read_recordings(self.listing) if symbol in self._symbols(each)), None)

    def signals(self, rows: range, speed: float) -> Iterator[Signal]:
        for recording in read_recordings(self.listing, np.array(rows)):
            try:
                yield self._signal(recording, speed)
            except ValueError as error:
                raise ValueError(f"{recording.place}: {error}") from error

    def transcripts(self, rows: Indices, num_samples: Sequence[int]) -> Iterator[Transcript]:
        for recording, length in zip(read_recordings(self.listing, rows), num_samples, strict=True):
            yield Transcript(recording.id, self._symbols(recording), self._frame_positions(recording, length))

    def _symbols(self, recording: Recording) -> list[str]:
        return split_symbols(normalize_text(recording.text or "", self.text_normalization), self.units)

    def _frame_positions(self, recording: Recording, length: int) -> Indices | None:
        """The number of the symbol that sounds at each frame's centre. A symbol lasts until the next begins."""
        if recording.alignment is None:
            return None
        starts, end = recording.alignment
        if end > length + self.front_end.fbank.frame_size:
            raise ValueError(
                f"{recording.clip.path} has {length:,} samples, but {Path(recording.place).name} runs to {end:,}. "
                "The audio is truncated, or the labels are another recording's. Copy both again."
            )
        if length - end > _LONGEST_UNLABELLED_END_S * self.front_end.sample_rate:
            warnings.warn(
                f"{recording.place} ends at sample {end:,} of {length:,}, so it may be truncated.", stacklevel=1
            )
        return (np.searchsorted(starts, self.front_end.frame_centers(length), side="right") - 1).clip(min=0)

    def _signal(self, recording: Recording, speed: float) -> Signal:
        path = recording.clip.path
        if reason := self._reason_to_leave_out(recording):
            return Signal(_LEFT_OUT, 0, 0, notices=[(f"{reason}, and will not be used", path)])
        is_aligned = recording.alignment is not None
        samples, notices = read_clip(recording.clip, self.front_end.sample_rate, exact_rate=is_aligned)
        features = self.front_end(self.front_end.at_speed(samples, speed), path)
        if self.front_end.gives_waveform and np.abs(samples).max() > 2:
            notices.append("samples far outside [-1, 1], which are clipped")
        return Signal(
            features, len(samples), crc32c(samples.data), recording.speaker, [(notice, path) for notice in notices]
        )

    def _reason_to_leave_out(self, recording: Recording) -> str | None:
        if self.min_seconds is None and self.max_seconds is None:
            return None
        seconds = clip_seconds(recording.clip)
        if self.min_seconds is not None and seconds < self.min_seconds:
            return f"less audio than min_seconds={self.min_seconds:g}"
        if self.max_seconds is not None and seconds > self.max_seconds:
            return f"more audio than max_seconds={self.max_seconds:g}"
        return None
