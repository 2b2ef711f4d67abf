"""Any corpus of recordings and transcripts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from batchwell.datamodules.options import LoaderOptions, Split
from batchwell.datamodules.speech.audio_datamodule import AudioDataModule
from batchwell.datamodules.speech.base import ClosingRule, Normalize
from batchwell.datamodules.speech.corpora import Corpus, Part, find_corpus, parts_of
from batchwell.datamodules.speech.dataset import SpeechDataset
from batchwell.datamodules.speech.front_end import Features
from batchwell.spelling import TextNormalization, Units

Recordings = str | Path | list[Any] | None


class SpeechDataModule(AudioDataModule):
    """Speech as it is distributed, in batches like those of `TIMITDataModule`, with `speaker` where it is known.

    A split is a JSON Lines manifest, a CSV or TSV table, a Kaldi data folder, a LibriSpeech folder, a list of dicts,
    or a list of several of these. A line or dict is `{"audio_filepath": "clips/a.wav", "text": "sil hh ay sil"}`, and
    may have `id`, `speaker`, `offset`, `duration` and `channel`.

    Args:
        train: The recordings to train on.
        val: Those to validate on.
        test: Those to test on.
        predict: Those to transcribe, which need no text; by default `test`.
        audio_dir: Where relative paths start; by default beside a manifest or table, else in the working folder.
    """

    compares_test_in_fit = True

    def __init__(
        self,
        train: Recordings = None,
        val: Recordings = None,
        test: Recordings = None,
        *,
        predict: Recordings = None,
        audio_dir: str | Path | None = None,
        units: Units = "symbols",
        phones: Sequence[str] | None = None,
        text_normalization: TextNormalization = "verbatim",
        min_seconds: float | None = None,
        max_seconds: float | None = None,
        speed_perturbation: Sequence[float] | None = None,
        max_frames: int | None = 10_000,
        closing_rule: ClosingRule = "ceiling",
        features: Features = "fbank",
        sample_rate: int = 16_000,
        num_bins: int = 40,
        energy: bool = True,
        deltas: bool = True,
        normalize: Normalize = True,
        pad: bool = True,
        **loader: Unpack[LoaderOptions],
    ) -> None:
        super().__init__(
            units=units,
            phones=phones,
            text_normalization=text_normalization,
            min_seconds=min_seconds,
            max_seconds=max_seconds,
            speed_perturbation=speed_perturbation,
            max_frames=max_frames,
            closing_rule=closing_rule,
            features=features,
            sample_rate=sample_rate,
            num_bins=num_bins,
            energy=energy,
            deltas=deltas,
            normalize=normalize,
            pad=pad,
            **loader,
        )
        self._given = {"train": train, "val": val, "test": test, "predict": predict}
        if not self.parts:
            raise ValueError("SpeechDataModule needs a manifest or another corpus: set train, val, test or predict.")
        self.audio_dir = None if audio_dir is None else Path(audio_dir).expanduser()

    @property
    def parts(self) -> dict[str, list[Part]]:
        """Each split's paths and lists of dicts as they are now, since a list may be edited in place."""
        parts = {split: found for split, value in self._given.items() if (found := parts_of(split, value))}
        if "test" in parts:
            parts.setdefault("predict", parts["test"])
        return parts

    @property
    def manifests(self) -> dict[str, Path]:
        """The path of each split that was given as one."""
        return {split: first for split, (first, *rest) in self.parts.items() if isinstance(first, Path) and not rest}

    def corpora(self, split: Split) -> list[Corpus]:
        parts = self.parts.get(split, ())
        names = [f"{split}[{number}]" if len(parts) > 1 else split for number in range(len(parts))]
        return [
            find_corpus(part, name, self.audio_dir, needs_text=split != "predict")
            for part, name in zip(parts, names, strict=True)
        ]

    def load_split(self, split: Split) -> SpeechDataset | None:
        if (dataset := super().load_split(split)) is not None:
            listed = (file for corpus in self.corpora(split) for file in corpus.files)
            dataset.watched_files = [*dataset.watched_files, *listed]
        return dataset

    def describe_protocol(self) -> dict[str, Any]:
        return {
            "dataset": "manifests",
            "manifests": {split: " + ".join(map(_name, parts)) for split, parts in self.parts.items()},
            "units": self.units,
            "text_normalization": self.text_normalization,
            "departures": ["This is not a published benchmark."],
        }


def _name(part: Part) -> str:
    return part.name if isinstance(part, Path) else f"a list of {len(part):,}"
