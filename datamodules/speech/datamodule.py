"""Any corpus of recordings and transcripts, from JSON Lines manifests."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from crc32c import crc32c

from batchwell.datamodules.options import LoaderOptions, Split, only_loader_options
from batchwell.datamodules.speech.audio import read_audio
from batchwell.datamodules.speech.base import BaseSpeechDataModule, ClosingRule, Source
from batchwell.datamodules.speech.cache import Utterance
from batchwell.datamodules.speech.dataset import SpeechDataset
from batchwell.datamodules.speech.front_end import FrontEnd
from batchwell.datamodules.speech.manifest import Recording, read_manifest


class SpeechDataModule(BaseSpeechDataModule):
    """Speech listed in manifests, in batches like those of `TIMITDataModule`.

    A line is `{"audio_filepath": "clips/a.wav", "text": "sil hh ay sil", "id": "a"}`. The text is symbols
    between spaces, and the id is optional. Audio is WAV, FLAC or SPHERE, at any rate, mono or stereo.

    Args:
        train: The manifest to train on. Relative paths in a manifest start from its folder.
        val: The manifest to validate on.
        test: The manifest to test on.
        predict: The manifest to transcribe, which needs no text; by default `test`.
        phones: The symbols, in the order of their labels; by default those of `train`, sorted.
        max_frames: The ceiling on a batch's size times its longest length. None gives batches of `batch_size`.
        closing_rule: `floor` closes a batch only once it has reached `max_frames`, as Fuel's MaximumFrameCache does.
        sample_rate: The rate that all audio is brought to, in Hz.
        num_bins: The number of mel bins.
        energy: Whether the log energy comes before them.
        deltas: Whether deltas and delta-deltas follow.
        normalize: Whether features get the training split's mean and deviation removed.
        pad: Whether to pad. Otherwise sequences are `Ragged`.
    """

    compares_test_in_fit = True

    def __init__(
        self,
        train: str | Path | None = None,
        val: str | Path | None = None,
        test: str | Path | None = None,
        *,
        predict: str | Path | None = None,
        phones: Sequence[str] | None = None,
        max_frames: int | None = 10_000,
        closing_rule: ClosingRule = "ceiling",
        sample_rate: int = 16_000,
        num_bins: int = 40,
        energy: bool = True,
        deltas: bool = True,
        normalize: bool = True,
        pad: bool = True,
        **loader: Unpack[LoaderOptions],
    ) -> None:
        super().__init__(
            max_frames, closing_rule, normalize, alignments=False, pad=pad, **only_loader_options(self, loader)
        )
        given = {"train": train, "val": val, "test": test, "predict": predict or test}
        self.manifests = {split: Path(path).expanduser() for split, path in given.items() if path}
        if not self.manifests:
            raise ValueError("SpeechDataModule needs a manifest: set train, val, test or predict.")
        self._phones = None if phones is None else [unicodedata.normalize("NFC", phone) for phone in phones]
        if self._phones is not None and (isinstance(phones, str) or not 0 < len({*self._phones}) == len(self._phones)):
            raise ValueError(f"phones must be a list that names each symbol once, but got {phones!r}.")
        self.sample_rate = sample_rate
        self.front_end = FrontEnd(sample_rate=sample_rate, num_bins=num_bins, energy=energy, deltas=deltas)
        self.feature_options = self.front_end.options

    def declared_phones(self) -> list[str] | None:
        return self._phones

    def load_split(self, split: Split) -> SpeechDataset | None:
        if (dataset := super().load_split(split)) is not None:
            dataset.watched_files = [*dataset.watched_files, self.manifests[split]]
        return dataset

    def source(self, split: Split) -> Source | None:
        if split not in self.manifests:
            return None
        recordings = self._recordings(split)
        files = [self.manifests[split], *(recording.audio for recording in recordings)]
        return Source(files, None, len(recordings), lambda: map(self._read, recordings))

    def locate(self, split: Split, symbol: str) -> str:
        return next(recording.place for recording in self._recordings(split) if symbol in recording.symbols)

    def describe_protocol(self) -> dict[str, Any]:
        manifests = {split: path.name for split, path in self.manifests.items()}
        return {"dataset": "manifests", "manifests": manifests, "departures": ["This is not a published benchmark."]}

    def _recordings(self, split: Split) -> list[Recording]:
        return read_manifest(self.manifests[split], needs_text=split != "predict")

    def _read(self, recording: Recording) -> Utterance:
        try:
            samples = read_audio(
                recording.audio, self.sample_rate, offset=recording.offset, duration=recording.duration
            )
            return Utterance(
                recording.id, self.front_end(samples, recording.audio), recording.symbols, crc32c(samples.data)
            )
        except ValueError as error:
            raise ValueError(f"{recording.place}: {error}") from error
