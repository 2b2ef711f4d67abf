"""A split whose signals come from audio files, and whose transcripts from text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from crc32c import crc32c

from batchwell.datamodules.speech.audio import Samples, clip_seconds, read_clip
from batchwell.datamodules.speech.front_end import FrontEnd
from batchwell.datamodules.speech.listing import Listing
from batchwell.datamodules.speech.recording import Recording
from batchwell.datamodules.speech.source import Signal, Source, Transcript
from batchwell.spelling import TextNormalization, Units, normalize_text, split_symbols

_LEFT_OUT = np.empty((0, 0), np.float32)


@dataclass
class AudioSource(Source):
    """Reads the recordings of a listing. `AudioDataModule` describes the options."""

    listing: Listing
    front_end: FrontEnd
    units: Units
    text_normalization: TextNormalization
    min_seconds: float | None
    max_seconds: float | None

    exact_rate = False  # whether audio of another rate is refused

    def __len__(self) -> int:
        return len(self.listing)

    def signal_version(self, rows: range | None = None) -> Any:
        options = [self.front_end.options, self.min_seconds, self.max_seconds, self.exact_rate]
        return [self.listing.audio_version(rows), *options]

    def transcript_version(self) -> Any:
        return [self.listing.folder.name, self.units, self.text_normalization]

    def origins(self) -> list[str]:
        return self.listing.origins()

    def signals(self, rows: range, speed: float) -> Iterator[Signal]:
        for recording in map(self.listing.__getitem__, rows):
            try:
                yield self._signal(recording, speed)
            except ValueError as error:
                raise ValueError(f"{recording.place}: {error}") from error

    def transcripts(self, rows: Sequence[int], num_samples: Sequence[int]) -> Iterator[Transcript]:
        return (Transcript(each.id, self._symbols(each)) for each in map(self.listing.__getitem__, rows))

    def samples(self, row: int, expected_count: int) -> Samples:
        """Reads one recording again, for a batch."""
        recording = self.listing[row]
        samples, _ = read_clip(recording.clip, self.front_end.sample_rate)
        if len(samples) != expected_count:
            raise ValueError(
                f"{recording.place}: {recording.clip.path} gives {len(samples):,} samples, and gave {expected_count:,} "
                "when the data was prepared. Call prepare_data() and setup() again."
            )
        return samples.clip(-1, 1, out=samples)

    def locate(self, symbol: str) -> str:
        """The place where a symbol first occurs."""
        return next((each.place for each in self.listing if symbol in self._symbols(each)), "A transcript")

    def _symbols(self, recording: Recording) -> list[str]:
        return split_symbols(normalize_text(recording.text or "", self.text_normalization), self.units)

    def _signal(self, recording: Recording, speed: float) -> Signal:
        path = recording.clip.path
        if reason := self._reason_to_leave_out(recording):
            return Signal(_LEFT_OUT, 0, 0, notices=[(f"{reason}, and will not be used", path)])
        samples, notices = read_clip(recording.clip, self.front_end.sample_rate, exact_rate=self.exact_rate)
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
