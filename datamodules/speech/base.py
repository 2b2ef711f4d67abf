"""What the speech datamodules share: the feature cache, symbols, statistics and the frame budget."""

import logging
from abc import abstractmethod
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, Unpack, cast

from batchwell.batch.containers import Batch
from batchwell.datamodules.base import BaseDataModule
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.loading.pipeline import Steps
from batchwell.datamodules.loading.plan import Batching
from batchwell.datamodules.options import LoaderOptions, Split, splits_of
from batchwell.datamodules.speech.audio import IncompleteCorpusError
from batchwell.datamodules.speech.cache import SplitCache, StoredSplit
from batchwell.datamodules.speech.dataset import SpeechDataset
from batchwell.datamodules.speech.frame_floor import FrameFloor
from batchwell.datamodules.speech.front_end import record_steps
from batchwell.datamodules.speech.phone_sets import PhoneSet, fold
from batchwell.datamodules.speech.picture import draw_utterances
from batchwell.datamodules.speech.signal_cache import Normalization, Statistics
from batchwell.datamodules.speech.signals import CachedFeatures
from batchwell.datamodules.speech.source import Source
from batchwell.errors.arguments import one_of, whole_number
from batchwell.spelling import TextNormalization, Units
from batchwell.transforms.alignment import PadAlignment
from batchwell.transforms.compose import Transform
from batchwell.transforms.pad import Pad

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

ClosingRule = Literal["ceiling", "floor"]
Normalize = bool | Literal["speaker"]

_TEXT_OPTIONS = {"units": "symbols", "text_normalization": "verbatim"}  # as in checkpoints that name none
_NO_TRAINING_SPLIT = (
    "The symbols and statistics come from the training split or from a checkpoint, and there is neither. Add the "
    "training data, pass ckpt_path, or call datamodule.use_saved_spec(model.spec)."
)


class BaseSpeechDataModule(BaseDataModule):
    """Serves speech from a cache of features. A subclass says where each split comes from, in `source`.

    Attributes:
        feature_options: What decides the features; a checkpoint is refused if its own differ.
        phone_set: The TIMIT phone set that labels are folded to, or None to keep the corpus's symbols.
        units: What a label stands for.
        text_normalization: What is done to a transcript before it is split into units.
    """

    feature_options: dict[str, Any]
    phone_set: PhoneSet | None = None
    units: Units = "symbols"
    text_normalization: TextNormalization = "verbatim"
    scored_fields = ("phonemes", "text")

    def __init__(
        self,
        max_frames: int | None,
        closing_rule: ClosingRule,
        normalize: Normalize,
        alignments: bool,
        pad: bool,
        **loader: Unpack[LoaderOptions],
    ) -> None:
        super().__init__(**loader)
        one_of("closing_rule", closing_rule, ("ceiling", "floor"))
        one_of("normalize", normalize, (True, False, "speaker"))
        self.max_frames = None if max_frames is None else whole_number("max_frames", max_frames)
        self.closing_rule, self.normalize, self.alignments, self.pad = closing_rule, normalize, alignments, pad
        self._from_checkpoint: dict[str, Any] = {}
        self._training: StoredSplit | None = None
        self._said: set[str] = set()

    @abstractmethod
    def source(self, split: Split) -> Source | None:
        """Finds a split's utterances without reading them. None means no such split, by the user's choice."""

    @abstractmethod
    def describe_protocol(self) -> dict[str, Any]:
        """The `dataset`'s name, its `departures` from the benchmark, and what else decides a score."""

    def declared_phones(self) -> list[str] | None:
        """The symbols, if they are known without the training split."""
        return None

    def declared_statistics(self) -> Statistics | None:
        """The statistics, if they are known without the training split."""
        return None

    def cached_speeds(self, split: Split) -> list[float]:
        """The other speeds at which a split's features are needed."""
        return []

    def make_dataset(self, split: Split, stored: StoredSplit, *, padded: bool) -> SpeechDataset:
        """The dataset of an open split."""
        features = CachedFeatures(stored.signals, stored.at_speeds)
        return SpeechDataset(stored, features, alignments=self.alignments, speakers=False, padded=padded)

    def locate(self, split: Split, symbol: str) -> str:
        """Names the place where a symbol first occurs, for a message."""
        return f"The {split} split"

    def scored_as(self) -> list[str | None]:
        """The symbol that each of `phones` is scored as: TIMIT's are folded to 39, others stay."""
        return [fold(phone, 39) if self.phone_set else phone for phone in self.phones]

    @property
    def phones(self) -> list[str]:
        """The symbol of each label: a checkpoint's, else those declared, else those of the training split."""
        if phones := self._from_checkpoint.get("phones") or self.declared_phones():
            return list(phones)
        # Without a training split these stand in until a checkpoint brings its own.
        known = [self._training] if self._training else [self._speech(split).stored for split in self.datasets]
        if not known:
            raise ValueError("The symbols are not known yet. Call prepare_data() and setup(stage) first.")
        return sorted({symbol for stored in known for symbol in stored.transcripts.symbols}) or ["<unknown>"]

    @property
    def symbols(self) -> list[str]:
        """Another name for `phones`, which may be characters or words."""
        return self.phones

    @property
    def statistics(self) -> Statistics | None:
        """The `mean` and `std` that features are normalised by: a checkpoint's, else those of the training split."""
        if self.normalize in (False, "speaker"):
            return None
        own = self._training.signals.statistics if self._training else None
        return self._from_checkpoint.get("statistics") or self.declared_statistics() or own

    def prepare_data(self) -> None:
        super().prepare_data()
        if self.trainer and self.trainer.state.fn != "fit" and self._needs_training_split():
            with suppress(FileNotFoundError, IncompleteCorpusError):  # a checkpoint may yet stand in for it
                self.prepare_split("train")

    def prepare_split(self, split: Split) -> None:
        if cache := self._cache(split):
            cache.build(split)

    def load_split(self, split: Split) -> SpeechDataset | None:
        if (stored := self._open(split)) is None:
            return None
        if self.alignments and stored.transcripts.positions is None:
            raise ValueError(f"The {split} split has no alignments. Set alignments=False, or use UniformAlignment.")
        has_host_steps = bool(self.transforms or (split == "train" and self.train_transforms))
        return self.make_dataset(split, stored, padded=self.pad and not has_host_steps)

    def setup(self, stage: str | None = None) -> None:
        super().setup(stage)
        self._training = None
        if "train" in self.datasets:
            self._training = self._speech("train").stored
        elif self._needs_training_split():
            with suppress(FileNotFoundError, IncompleteCorpusError):
                self._training = self._open("train")
        self._configure_datasets()
        # A split that is open from an earlier stage has its say only when it is used.
        for split in (split for split in splits_of(stage) if split in self.datasets):
            if split == "train" and (reason := self._untrainable_symbol()):
                raise ValueError(reason)
            if split != "predict" and not self._speech(split).stored.transcripts.symbols:
                self._say_once(f"In the {split} split, every transcript is empty.")
            for notice, (count, file) in self._speech(split).stored.signals.notices.items():
                subject = f"{file} has" if count == 1 else f"{count:,} recordings, such as {file}, have"
                self._say_once(f"In the {split} split, {subject} {notice}.")

    def apply_saved_spec(self, spec: dict[str, Any]) -> None:
        if "feature_options" not in spec:
            return
        saved = {**spec["feature_options"], **{name: spec.get(name, usual) for name, usual in _TEXT_OPTIONS.items()}}
        own = {**self._all_feature_options(), **self._text_options()}
        if spec["phone_set"] and self.phone_set:
            saved["phone_set"], own["phone_set"] = spec["phone_set"], self.phone_set
        if changed := [name for name in {**saved, **own} if saved.get(name) != own.get(name)]:
            there, here = (", ".join(f"{name}={side.get(name)}" for name in changed) for side in (saved, own))
            raise ValueError(f"The checkpoint was trained on data with {there}, but this has {here}. Use its options.")
        self._from_checkpoint = {name: spec[name] for name in ("phones", "scored_as", "statistics")}
        self._configure_datasets()

    def steps(self, split: Split) -> Steps:
        decode: list[Transform] = [] if self._speech(split).padded else [Pad()]
        return Steps(decode=decode + [PadAlignment()] * self.alignments) if self.pad else Steps()

    def batching(self, split: Split, batch_size: int | None) -> Batching:
        dataset = self._speech(split)
        if dataset.unusable_reason:
            raise ValueError(dataset.unusable_reason)
        if split in ("val", "test") and (unseen := self._unseen_symbols(split)):
            self._say_once(
                f"The {split} split has {len(unseen)} symbol(s) that training never saw, which count as errors: "
                f"{', '.join(map(repr, unseen)):.200}. They are in a batch's text, but not in its phonemes."
            )
        if self.closing_rule == "floor" and self.max_frames is not None:
            return FrameFloor(dataset.lengths, self.max_frames, batch_size)
        return super().batching(split, batch_size)

    def describe(self) -> dict[str, Any]:
        options = self._all_feature_options()
        return {
            "phones": self.phones,
            **self._text_options(),
            "max_frames": self.max_frames,
            "longest_frames": {split: self._speech(split).lengths.max() for split in self.datasets},
            "phone_set": self.phone_set,
            "scored_as": self._from_checkpoint.get("scored_as") or self.scored_as(),
            "feature_options": options,
            "statistics": self.statistics,
            "feature_steps": record_steps([*self.transforms, *self.device_transforms]),
            "protocol": {**self.describe_protocol(), "features": options},
        }

    def resume_settings(self) -> dict[str, Any]:
        _, signals, transcripts, _ = self._speech("train").stored
        positions = digest(transcripts.positions.array) if self.alignments and transcripts.positions else None
        return {"the recordings' digest": digest(signals.checksums), "alignments": positions}

    def draw(self, batch: Batch, figure: "Figure") -> None:
        draw_utterances(batch, figure, [*map(self._speech, self.datasets)], self.spec)

    def _all_feature_options(self) -> dict[str, Any]:
        return {**self.feature_options, "normalize": self.normalize}

    def _text_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _TEXT_OPTIONS}

    def _needs_training_split(self) -> bool:
        needs_statistics = self.normalize not in (False, "speaker") and self.declared_statistics() is None
        return not self._from_checkpoint and (needs_statistics or self.declared_phones() is None)

    def _stored_normalization(self, split: Split) -> Normalization:
        if self.normalize == "speaker":
            return "speaker"
        # The other splits are stored as they are, so that their entries do not depend on the training split.
        return self.declared_statistics() or "own" if self.normalize and split == "train" else None

    def _cache(self, split: Split) -> SplitCache | None:
        if (source := self.source(split)) is None:
            return None
        return SplitCache(self.cache_dir, source, self._stored_normalization(split), self.cached_speeds(split))

    def _open(self, split: Split) -> StoredSplit | None:
        return cache.open() if (cache := self._cache(split)) else None

    def _say_once(self, message: str) -> None:
        if message not in self._said and (self.trainer is None or self.trainer.is_global_zero):
            self._said.add(message)
            log.warning("%s", message)

    def _speech(self, split: Split) -> SpeechDataset:
        return cast(SpeechDataset, self.dataset(split))

    def _fold(self, symbol: str) -> str | None:
        return fold(symbol, self.phone_set) if self.phone_set else symbol

    def _unseen_symbols(self, split: Split) -> list[str]:
        known = {*self.phones, None}
        return [symbol for symbol in self._speech(split).stored.transcripts.symbols if self._fold(symbol) not in known]

    def _untrainable_symbol(self) -> str | None:
        if not (unseen := self._unseen_symbols("train")):
            return None
        return (
            f"{self.locate('train', unseen[0])} has the symbol {self._fold(unseen[0])!r}, which is not among the "
            f"{len(self.phones)} of {'the checkpoint' if self._from_checkpoint else 'phones'}: "
            f"{' '.join(self.phones):.400}. Correct it, or train with phones that list it."
        )

    def _configure_datasets(self) -> None:
        numbers: dict[str | None, int] = {phone: number for number, phone in enumerate(self.phones)}
        no_training_split = _NO_TRAINING_SPLIT if self._training is None and self._needs_training_split() else None
        for split in self.datasets:
            dataset = self._speech(split)
            labels = {symbol: numbers.get(self._fold(symbol)) for symbol in dataset.stored.transcripts.symbols}
            gives_text = self.units != "symbols" or self._unseen_symbols(split)
            dataset.configure(labels, self.statistics, self.units if gives_text else None)
            dataset.unusable_reason = self._untrainable_symbol() if split == "train" else no_training_split
