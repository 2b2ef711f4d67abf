"""TIMIT, by the standard protocol."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np

from batchwell.datamodules.options import LoaderOptions, Split, only_loader_options
from batchwell.datamodules.speech.audio_datamodule import AudioDataModule
from batchwell.datamodules.speech.base import ClosingRule, Normalize
from batchwell.datamodules.speech.corpora import Corpus
from batchwell.datamodules.speech.front_end import Features
from batchwell.datamodules.speech.phone_sets import GLOTTAL_STOP, PhoneSet, phones_of
from batchwell.datamodules.storage.folders import data_folder
from batchwell.datamodules.timit.source import TimitSource, read_recording
from batchwell.datamodules.timit.splits import TimitSplits
from batchwell.datamodules.timit.tree import TimitFiles, find_utterances, is_synthetic

log = logging.getLogger(__name__)


class TIMITDataModule(AudioDataModule):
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
        speed_perturbation: Speeds, such as `[0.9, 1.0, 1.1]`. In each epoch, a training utterance takes one of them.
        features: Cached filterbanks, or `waveform`, float32 `[B, S]` from -1 to 1, in place of `features`.
        num_bins: The number of mel bins.
        energy: Whether the log energy comes before them.
        deltas: Whether deltas and delta-deltas follow.
        normalize: Whether features get the training split's mean and deviation removed or, with `speaker`, their own
            speaker's.
        alignments: Whether batches hold `frame_labels` and `alignment`, by the phone at each frame's centre.
        pad: Whether to pad. Otherwise sequences are `Ragged`, and `alignment` holds each frame's label position.
    """

    source_class = TimitSource
    gives_speakers = False  # an id starts with its speaker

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
        speed_perturbation: Sequence[float] | None = None,
        features: Features = "fbank",
        num_bins: int = 40,
        energy: bool = True,
        deltas: bool = True,
        normalize: Normalize = True,
        alignments: bool = False,
        pad: bool = True,
        **loader: Unpack[LoaderOptions],
    ) -> None:
        super().__init__(
            phones=phones_of(phone_set),
            speed_perturbation=speed_perturbation,
            max_frames=max_frames,
            closing_rule=closing_rule,
            features=features,
            num_bins=num_bins,
            energy=energy,
            deltas=deltas,
            normalize=normalize,
            pad=pad,
            **only_loader_options(self, loader),
        )
        self.data_dir, self.phone_set, self.alignments = data_folder(data_dir), phone_set, alignments
        self.splits = TimitSplits(test_set, val_speakers, test_speakers, include_sa)
        self._corpus: list[TimitFiles] = []

    def corpora(self, split: Split) -> list[Corpus]:
        chosen = self.splits.choose(find_utterances(self.data_dir), split, self.data_dir)
        label_files, audio_files = zip(*(files.require_paths() for files in chosen), strict=True)
        options = [[files.id for files in chosen], [str(path) for path in audio_files]]
        return [Corpus(str(self.data_dir), list(label_files), options, partial(map, read_recording, chosen))]

    def setup(self, stage: str | None = None) -> None:
        if (corpus := find_utterances(self.data_dir)) != self._corpus:
            self._corpus = corpus
            if departures := self._departures():
                log.warning("Scores on this data are not comparable with published ones. %s", " ".join(departures))
        super().setup(stage)

    def describe_protocol(self) -> dict[str, Any]:
        rules = {**self.splits.options, "phone_set": self.phone_set}
        return {"dataset": "TIMIT", **rules, "synthetic": self._is_synthetic(), "departures": self._departures()}

    def split_departures(self, split: Split) -> list[str]:
        # TIMIT has no published digests, but toolkits agree on the number of reference phones.
        if (expected := self.splits.reference_phones().get(split)) is None or self._departures():
            return []
        stored = self._speech(split).stored.transcripts
        found = int(np.array([symbol != GLOTTAL_STOP for symbol in stored.symbols])[stored.labels.array].sum())
        return [] if found == expected else [f"The {split} split has {found:,} reference phones, not {expected:,}."]

    def _is_synthetic(self) -> bool:
        return any(is_synthetic(files.folder) for files in self._corpus[:1])

    def _departures(self) -> list[str]:
        return ["The corpus is synthetic."] * self._is_synthetic() + self.splits.departures(self._corpus)
