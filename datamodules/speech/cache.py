"""All that is cached of one split of speech."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from batchwell.datamodules.speech import transcript_cache
from batchwell.datamodules.speech.signal_cache import Normalization, SignalCache, StoredSignals
from batchwell.datamodules.speech.source import Source
from batchwell.datamodules.speech.transcript_cache import StoredTranscripts, write_transcripts
from batchwell.datamodules.storage.cache import CacheEntry


class StoredSplit(NamedTuple):
    """A split's source, its signals and transcripts, and its signals at other speeds."""

    source: Source
    signals: StoredSignals
    transcripts: StoredTranscripts
    at_speeds: dict[float, StoredSignals]


class SplitCache:
    """The entries of a split: its signals, their transcripts, and the signals at each of `speeds`."""

    def __init__(self, cache_dir: Path, source: Source, normalization: Normalization, speeds: Sequence[float]) -> None:
        self.source, self.speeds = source, speeds
        self._signal_cache = partial(SignalCache, cache_dir, source, source.signal_version())
        self._signals = self._signal_cache(normalization)
        options = [self._signals.entry.name, source.transcript_version()]
        self._transcripts = CacheEntry(
            cache_dir, "speech/transcripts", version=transcript_cache.VERSION, options=options, origins=source.origins
        )

    def build(self, split: str) -> None:
        """Fills the entries that are missing."""
        self._signals.build(f"Preparing {split}")
        signals = self._signals.open()

        def write(folder: Path) -> None:
            transcripts = self.source.transcripts(signals.rows.tolist(), signals.sample_counts.tolist())
            write_transcripts(transcripts, signals.frame_counts, folder)

        self._transcripts.build(write)
        for speed, cache in self._at_speeds(signals).items():
            cache.build(f"Preparing {split} at speed {speed:g}")

    def open(self) -> StoredSplit:
        signals = self._signals.open()
        at_speeds = {speed: cache.open() for speed, cache in self._at_speeds(signals).items()}
        return StoredSplit(self.source, signals, StoredTranscripts(self._transcripts.open()), at_speeds)

    def _at_speeds(self, signals: StoredSignals) -> dict[float, SignalCache]:
        normalization = signals.applied or self._signals.normalization
        return {speed: self._signal_cache(normalization, speed) for speed in self.speeds}
