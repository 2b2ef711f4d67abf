"""What the speech datamodules share: the feature cache, symbols, statistics and the frame budget."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Unpack, cast

from tqdm.auto import tqdm

from batchwell.arguments import one_of, whole_number
from batchwell.batch import Batch
from batchwell.datamodules.base import BaseDataModule
from batchwell.datamodules.loading.pipeline import Steps
from batchwell.datamodules.loading.plan import Batching
from batchwell.datamodules.options import LoaderOptions, Split, splits_of
from batchwell.datamodules.speech.audio import IncompleteCorpusError
from batchwell.datamodules.speech.cache import VERSION, Statistics, StoredUtterances, Utterance, write_utterances
from batchwell.datamodules.speech.dataset import SpeechDataset
from batchwell.datamodules.speech.frame_floor import FrameFloor
from batchwell.datamodules.speech.front_end import record_steps
from batchwell.datamodules.speech.phone_sets import PhoneSet, fold
from batchwell.datamodules.speech.picture import draw_utterances
from batchwell.datamodules.storage.cache import CacheEntry, digest
from batchwell.transforms.alignment import PadAlignment
from batchwell.transforms.compose import Transform
from batchwell.transforms.pad import Pad

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ClosingRule = Literal["ceiling", "floor"]

_NO_TRAINING_SPLIT = (
    "The symbols and statistics come from the training split or from a checkpoint, and there is neither. Add the "
    "training data, pass ckpt_path, or call datamodule.use_saved_spec(model.spec)."
)


class Source(NamedTuple):
    """Where a split's utterances come from.

    Attributes:
        files: The files that they are made from. A change to any builds the cache anew.
        options: All else that decides them, as JSON values.
        size: Their number.
        read: Makes them, one by one.
    """

    files: list[Path]
    options: Any
    size: int
    read: Callable[[], Iterable[Utterance]]


class BaseSpeechDataModule(BaseDataModule):
    """Serves speech from a cache of features. A subclass says where each split comes from, in `source`.

    Attributes:
        feature_options: What decides the features; a checkpoint is refused if its own differ.
        phone_set: The TIMIT phone set that labels are folded to, or None to keep the corpus's symbols.
    """

    feature_options: dict[str, Any]
    phone_set: PhoneSet | None = None
    scored_fields = ("phonemes",)

    def __init__(
        self,
        max_frames: int | None,
        closing_rule: ClosingRule,
        normalize: bool,
        alignments: bool,
        pad: bool,
        **loader: Unpack[LoaderOptions],
    ) -> None:
        super().__init__(**loader)
        one_of("closing_rule", closing_rule, ("ceiling", "floor"))
        self.max_frames = None if max_frames is None else whole_number("max_frames", max_frames)
        self.closing_rule, self.normalize, self.alignments, self.pad = closing_rule, normalize, alignments, pad
        self._from_checkpoint: dict[str, Any] = {}
        self._training: StoredUtterances | None = None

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
        return sorted({symbol for stored in known for symbol in stored.symbols}) or ["<unknown>"]

    @property
    def statistics(self) -> Statistics | None:
        """The `mean` and `std` that features are normalised by: a checkpoint's, else those of the training split."""
        own = self._training.statistics if self._training else None
        return self._from_checkpoint.get("statistics") or self.declared_statistics() or own if self.normalize else None

    def prepare_data(self) -> None:
        super().prepare_data()
        if self.trainer and self.trainer.state.fn != "fit" and self._needs_training_split():
            with suppress(FileNotFoundError, IncompleteCorpusError):  # a checkpoint may yet stand in for it
                self.prepare_split("train")

    def prepare_split(self, split: Split) -> None:
        if (source := self.source(split)) is None:
            return

        def write(folder: Path) -> None:
            progress = tqdm(source.read(), f"Caching {split} features", source.size, leave=False, mininterval=1)
            with progress:
                write_utterances(folder, progress, self._stored_normalization(split))

        self._entry(split, source).build(write)

    def load_split(self, split: Split) -> SpeechDataset | None:
        if (stored := self._open(split)) is None:
            return None
        if self.alignments and stored.positions is None:
            raise ValueError(f"The {split} split has no alignments. Set alignments=False, or use UniformAlignment.")
        has_host_steps = bool(self.transforms or (split == "train" and self.train_transforms))
        return SpeechDataset(stored, alignments=self.alignments, padded=self.pad and not has_host_steps)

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
        for split in self.datasets.keys() & splits_of(stage):
            if reason := self._unknown_symbol(split):
                raise ValueError(reason)

    def apply_saved_spec(self, spec: dict[str, Any]) -> None:
        if "feature_options" not in spec:
            return
        saved, own = dict(spec["feature_options"]), self._all_feature_options()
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
        if self.closing_rule == "floor" and self.max_frames is not None:
            return FrameFloor(dataset.lengths, self.max_frames, batch_size)
        return super().batching(split, batch_size)

    def describe(self) -> dict[str, Any]:
        options = self._all_feature_options()
        return {
            "phones": self.phones,
            "phone_set": self.phone_set,
            "scored_as": self._from_checkpoint.get("scored_as") or self.scored_as(),
            "feature_options": options,
            "statistics": self.statistics,
            "feature_steps": record_steps([*self.transforms, *self.device_transforms]),
            "protocol": {**self.describe_protocol(), "features": options},
        }

    def resume_settings(self) -> dict[str, Any]:
        stored = self._speech("train").stored
        positions = digest(stored.positions.array) if self.alignments and stored.positions else None
        return {"the recordings' digest": digest(stored.checksums), "alignments": positions}

    def draw(self, batch: Batch, figure: "Figure") -> None:
        draw_utterances(batch, figure, [*map(self._speech, self.datasets)], self.phones, self.feature_options)

    def _all_feature_options(self) -> dict[str, Any]:
        return {**self.feature_options, "normalize": self.normalize}

    def _needs_training_split(self) -> bool:
        needs_statistics = self.normalize and self.declared_statistics() is None
        return not self._from_checkpoint and (needs_statistics or self.declared_phones() is None)

    def _stored_normalization(self, split: Split) -> Statistics | Literal["own"] | None:
        # The other splits are stored as they are, so that their entries do not depend on the training split.
        return self.declared_statistics() or "own" if self.normalize and split == "train" else None

    def _entry(self, split: Split, source: Source) -> CacheEntry:
        options = [source.options, self.feature_options, self._stored_normalization(split)]
        return CacheEntry(self.cache_dir, "speech", version=VERSION, sources=source.files, options=options)

    def _open(self, split: Split) -> StoredUtterances | None:
        source = self.source(split)
        return None if source is None else StoredUtterances(self._entry(split, source).open())

    def _speech(self, split: Split) -> SpeechDataset:
        return cast(SpeechDataset, self.dataset(split))

    def _fold(self, symbol: str) -> str | None:
        return fold(symbol, self.phone_set) if self.phone_set else symbol

    def _unknown_symbol(self, split: Split) -> str | None:
        known = dict.fromkeys(self.phones)
        for symbol in self._speech(split).stored.symbols:
            if (folded := self._fold(symbol)) is not None and folded not in known:
                return (
                    f"{self.locate(split, symbol)} has the symbol {folded!r}, which is not among the "
                    f"{len(known)} of {'the checkpoint' if self._from_checkpoint else 'the training data'}: "
                    f"{' '.join(known):.400}. Correct it, or train with phones that list it."
                )
        return None

    def _configure_datasets(self) -> None:
        numbers: dict[str | None, int] = {phone: number for number, phone in enumerate(self.phones)}
        no_training_split = _NO_TRAINING_SPLIT if self._training is None and self._needs_training_split() else None
        for split in self.datasets:
            dataset = self._speech(split)
            dataset.configure(
                {symbol: numbers.get(self._fold(symbol)) for symbol in dataset.stored.symbols}, self.statistics
            )
            dataset.unusable_reason = self._unknown_symbol(split) or no_training_split
