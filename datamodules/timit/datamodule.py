"""TIMIT, by the standard protocol."""

import logging
import warnings
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np
from crc32c import crc32c

from batchwell.datamodules.options import LoaderOptions, Split
from batchwell.datamodules.speech.audio import read_audio
from batchwell.datamodules.speech.base import BaseSpeechDataModule, ClosingRule, Source
from batchwell.datamodules.speech.cache import Utterance
from batchwell.datamodules.speech.front_end import FrontEnd
from batchwell.datamodules.speech.phone_sets import GLOTTAL_STOP, PHONES, PhoneSet, phones_of
from batchwell.datamodules.storage.folders import data_folder
from batchwell.datamodules.timit.phone_labels import read_phone_labels
from batchwell.datamodules.timit.splits import TimitSplits
from batchwell.datamodules.timit.tree import TimitFiles, find_utterances, is_synthetic

log = logging.getLogger(__name__)

SAMPLE_RATE = 16_000
_KNOWN_PHONES = frozenset(PHONES)
_LONGEST_UNLABELLED_END = SAMPLE_RATE  # the longest in NLTK's sample is 0.18 s


class TIMITDataModule(BaseSpeechDataModule):
    """The TIMIT corpus (Garofolo et al. 1993, LDC93S1), which is licensed and is never downloaded.

    By default it leaves out the SA sentences and gives 3,696 training utterances, the 400 of the 50-speaker
    development set and the 192 of the core test set. Batches hold:

    - `features`: float32 `[B, T, 123]`, log energy and 40 log mel bins with their deltas and delta-deltas;
    - `phonemes`: int64 `[B, L]`, indices into `phones`;
    - `features_lengths`, `features_mask`, `phonemes_lengths`, `phonemes_mask`; padding is 0;
    - `id`, such as `fvmh0_si836`, and `index`;
    - with alignments, `frame_labels` int64 `[B, T]`, which is -100 at padding and on a dropped q, and the
      one-hot `alignment`, float32 `[B, T, L]`.

    Args:
        data_dir: The corpus or a folder above it; by default `BATCHWELL_DATA`, else the user's data folder.
        max_frames: The ceiling on a batch's size times its longest length. None gives batches of `batch_size`.
        closing_rule: `floor` closes a batch only once it has reached `max_frames`, as Fuel's MaximumFrameCache does.
        phone_set: The phones to train on. Folding to 48 or 39 drops q.
        test_set: The 24 core test speakers, or all 168, among whom are the development speakers.
        val_speakers: Other speakers to validate on, such as `fvmh0,maeb0`. They leave the other splits.
        test_speakers: Other speakers to test on. They leave the other splits.
        include_sa: Whether to keep the two sentences that every speaker reads.
        num_bins: The number of mel bins.
        energy: Whether the log energy comes before them.
        deltas: Whether deltas and delta-deltas follow.
        normalize: Whether features get the training split's mean and deviation removed.
        alignments: Whether batches hold `frame_labels` and `alignment`, by the phone at each frame's centre.
        pad: Whether to pad. Otherwise sequences are `Ragged`, and `alignment` holds each frame's label position.
    """

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        max_frames: int | None = 10_000,
        closing_rule: ClosingRule = "ceiling",
        phone_set: PhoneSet = 48,
        test_set: Literal["core", "complete"] = "core",
        val_speakers: list[str] | str | None = None,
        test_speakers: list[str] | str | None = None,
        include_sa: bool = False,
        num_bins: int = 40,
        energy: bool = True,
        deltas: bool = True,
        normalize: bool = True,
        alignments: bool = False,
        pad: bool = True,
        **loader: Unpack[LoaderOptions],
    ) -> None:
        super().__init__(max_frames, closing_rule, normalize, alignments, pad, **loader)
        self.data_dir = data_folder(data_dir)
        self.phone_set, self._phones = phone_set, phones_of(phone_set)
        self.splits = TimitSplits(test_set, val_speakers, test_speakers, include_sa)
        self.front_end = FrontEnd(sample_rate=SAMPLE_RATE, num_bins=num_bins, energy=energy, deltas=deltas)
        self.feature_options = self.front_end.options
        self._corpus: list[TimitFiles] = []

    def declared_phones(self) -> list[str]:
        return self._phones

    def source(self, split: Split) -> Source:
        chosen = self.splits.choose(find_utterances(self.data_dir), split, self.data_dir)
        paths = [files.require_paths() for files in chosen]
        ids = [files.id for files in chosen]
        return Source([path for pair in paths for path in pair], ids, len(ids), lambda: map(self._read, chosen))

    def setup(self, stage: str | None = None) -> None:
        if (corpus := find_utterances(self.data_dir)) != self._corpus:
            self._corpus = corpus
            if departures := self._departures():
                log.warning("Scores on this data are not comparable with published ones. %s", " ".join(departures))
        super().setup(stage)

    def describe_protocol(self) -> dict[str, Any]:
        rules = {**self.splits.options, "phone_set": self.phone_set}
        return {"dataset": "TIMIT", **rules, "synthetic": self._is_synthetic(), "departures": self._departures()}

    def describe(self) -> dict[str, Any]:
        # TIMIT has no published digests, but toolkits agree on the number of reference phones.
        wrong_counts = {}
        for split, expected in self.splits.reference_phones().items():
            if split in self.datasets and not self._departures():
                stored = self._speech(split).stored
                is_scored = np.array([symbol != GLOTTAL_STOP for symbol in stored.symbols])
                if (found := int(is_scored[stored.labels].sum())) != expected:
                    wrong_counts[split] = [f"The {split} split has {found:,} reference phones, not {expected:,}."]
        return {**super().describe(), "split_departures": wrong_counts}

    def _is_synthetic(self) -> bool:
        return any(is_synthetic(files.folder) for files in self._corpus[:1])

    def _departures(self) -> list[str]:
        return ["The corpus is synthetic."] * self._is_synthetic() + self.splits.departures(self._corpus)

    def _read(self, files: TimitFiles) -> Utterance:
        label_file, audio_file = files.require_paths()
        labels = read_phone_labels(label_file, _KNOWN_PHONES)
        samples = read_audio(audio_file, SAMPLE_RATE, exact_rate=True)
        if labels.end > len(samples) + self.front_end.fbank.frame_size:
            raise ValueError(
                f"{audio_file} has {len(samples):,} samples, but {label_file.name} runs to {labels.end:,}. "
                "The audio is truncated, or the labels are another recording's. Copy both again."
            )
        if len(samples) - labels.end > _LONGEST_UNLABELLED_END:
            warnings.warn(
                f"{label_file} ends at sample {labels.end:,} of {len(samples):,}, so it may be truncated.", stacklevel=1
            )
        features = self.front_end(samples, audio_file)
        positions = labels.positions_at(self.front_end.frame_centers(len(features)))
        return Utterance(files.id, features, labels.phones, crc32c(samples.data), positions)
