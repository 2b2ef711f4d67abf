"""A datamodule for any data that slots can describe."""

import warnings
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from torch.utils.data import IterableDataset

from batchwell.batch.containers import Batch
from batchwell.datamodules.base import BaseDataModule
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.loading.pipeline import Steps
from batchwell.datamodules.loading.plan import Batching, FixedSize
from batchwell.datamodules.options import LoaderOptions, Split, splits_of
from batchwell.datamodules.slots.cache import FORMAT_VERSION, StoredSlots
from batchwell.datamodules.slots.dataset import SlotDataset
from batchwell.datamodules.slots.files import place_in
from batchwell.datamodules.slots.picture import draw_slots
from batchwell.datamodules.slots.sources import CollatedDataset, Examples, cache_file
from batchwell.datamodules.slots.symbols import given_vocabulary, text_rules, vocabulary_from
from batchwell.datamodules.storage.cache import CacheEntry
from batchwell.errors.arguments import one_of, whole_number
from batchwell.transforms.pad import Pad
from batchwell.transforms.slot import INTEGER_FIELDS, Slots, parse_slots

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SlotDataModule(BaseDataModule):
    """Your own examples, checked against slots, in batches that repeat, resume and split over ranks exactly.

    A split is a JSON Lines, CSV, TSV or Parquet file, a pandas or Hugging Face table, a list or any map-style dataset.
    A table's columns are matched to the slots by name. A file is checked once and cached as arrays. A batch has one
    entry per slot, and `index`. Split texts and class names come as indices into `vocabularies`.

    Args:
        slots: The fields of an example, by name.
        train: The training examples.
        val: The validation examples.
        test: The test examples.
        predict: The examples to predict, by default those of `test`. They need no label, and any `id` is kept.
        label_slots: The slots that `predict` may leave empty. By default those named `label`, `labels` or `target`, or
            else the last slot.
        max_frames: Batch by length: the ceiling on a batch's size times its longest length.
        length_slot: The slot whose number of items is an example's length; by default the first sequence.
        pad: Whether to pad the ragged slots, as `Pad` does.
    """

    compares_test_in_fit = True

    def __init__(
        self,
        slots: Slots,
        *,
        train: str | Path | Examples | None = None,
        val: str | Path | Examples | None = None,
        test: str | Path | Examples | None = None,
        predict: str | Path | Examples | None = None,
        label_slots: list[str] | None = None,
        max_frames: int | None = None,
        length_slot: str | None = None,
        pad: bool = False,
        **loader: Unpack[LoaderOptions],
    ) -> None:
        super().__init__(**loader)
        self.slots = parse_slots(slots)
        if "index" in self.slots:
            raise ValueError("The field 'index' is reserved for the examples' numbers. Give that slot another name.")
        given: dict[Split, Any] = {"train": train, "val": val, "test": test, "predict": predict}
        self.sources = {split: _checked_source(split, source) for split, source in given.items() if source is not None}
        if not self.sources:
            raise ValueError("SlotDataModule has no data. Give it at least one of train, val, test and predict.")
        self.max_frames = None if max_frames is None else whole_number("max_frames", max_frames)
        sequences = [name for name, slot in self.slots.items() if slot.levels or slot.split]
        self.length_slot = length_slot or next(iter(sequences), None)
        if (length_slot or max_frames) and self.length_slot not in sequences:
            raise ValueError(
                f"Batching by length needs length_slot to be one of the sequence slots, {sequences}, "
                f"but it is {length_slot!r}. A sequence has levels=1 or 2, or a split."
            )
        self.pad = pad
        usual = [name for name in self.slots if name.lower() in ("label", "labels", "target")] or [*self.slots][1:][-1:]
        chosen = [label_slots] if isinstance(label_slots, str) else usual if label_slots is None else label_slots
        self.label_slots = [one_of("Each of label_slots", name, self.slots) for name in chosen]
        self._saved_vocabularies: dict[str, list[str]] = {}
        self._vocabularies: dict[str, list[str]] = {}

    @property
    def vocabularies(self) -> dict[str, list[str]]:
        """After `setup`, the symbols or class names that the indices of each such slot stand for."""
        return self._vocabularies

    def prepare_split(self, split: Split) -> None:
        if isinstance(path := self._source(split), Path):
            write = partial(cache_file, path=path, slots=self.slots, labels=self._labels(split))
            self._cache_entry(split, path).build(write)
        if split != "train" and any(slot.has_vocabulary and not slot.vocabulary for slot in self.slots.values()):
            with suppress(OSError, TypeError, ValueError):  # a checkpoint may yet bring the vocabularies
                self.prepare_split("train")

    def load_split(self, split: Split) -> SlotDataset | None:
        source = self._source(split)
        if isinstance(source, Path):
            stored = StoredSlots(
                self._cache_entry(split, source).open(), self.slots, self.length_slot, place_in(source)
            )
            stored.watched_files = [source]
            return stored
        length_slot = self.length_slot if self.max_frames else None
        return None if source is None else CollatedDataset(source, self.slots, split, length_slot, self._labels(split))

    def setup(self, stage: str | None = None) -> None:
        super().setup(stage)
        self._use_vocabularies()
        for split in self.datasets if stage in (None, "fit") and not self._saved_vocabularies else ():
            if split in splits_of(stage) and split != "predict":
                self._check_usable(split)

    def apply_saved_spec(self, spec: dict[str, Any]) -> None:
        saved = {name: each for name, each in spec.get("vocabularies", {}).items() if name in self.slots}
        for name, vocabulary in saved.items():
            if (rules := text_rules(self.slots[name])) != vocabulary["rules"]:
                raise ValueError(f"The model was trained with the slot {name!r} as {vocabulary['rules']}, not {rules}.")
        self._saved_vocabularies = {name: each["symbols"] for name, each in saved.items()}
        self._use_vocabularies()

    def steps(self, split: Split) -> Steps:
        return Steps(decode=[Pad()] if self.pad else [])

    def batching(self, split: Split, batch_size: int | None) -> Batching:
        self._check_usable(split)
        if oddity := getattr(self.dataset(split), "oddity", None):
            warnings.warn(oddity, stacklevel=2)
        if self.dataset(split).lengths is None:  # examples to predict need not have the length slot
            return FixedSize(batch_size or self.default_batch_size)
        return super().batching(split, batch_size)

    def describe(self) -> dict[str, Any]:
        protocol = {"dataset": "slots", "departures": ["These are the user's own examples, not a published benchmark."]}
        sizes = {name: max(len(symbols), 1) for name, symbols in self.vocabularies.items()}
        slots = {name: slot.as_indices(sizes[name]) if name in sizes else slot for name, slot in self.slots.items()}
        return {
            "slots": {name: {key: getattr(slot, key) for key in INTEGER_FIELDS} for name, slot in slots.items()},
            "vocabularies": {
                name: {"rules": text_rules(self.slots[name]), "symbols": symbols}
                for name, symbols in self.vocabularies.items()
            },
            "protocol": protocol,
        }

    def resume_settings(self) -> dict[str, Any]:
        # A file's fingerprint covers all its values, while this one covers only a few examples.
        is_probed = isinstance(self.train_dataset, CollatedDataset) and self.train_dataset.fingerprint
        keys = self.example_keys("train") if is_probed else None
        return {} if keys is None else {"the examples' digest": digest(keys)}

    def draw(self, batch: Batch, figure: "Figure") -> None:
        draw_slots(batch, self.slots, figure)

    def _source(self, split: Split) -> Path | Examples | None:
        return self.sources.get("test" if split == "predict" and split not in self.sources else split)

    def _labels(self, split: Split) -> list[str] | None:
        return self.label_slots if split == "predict" else None

    def _use_vocabularies(self) -> None:
        """A checkpoint's win over the slot's own, and that over the training split's."""
        datasets = {split: each for split, each in self.datasets.items() if isinstance(each, SlotDataset)}
        train = cache(lambda: datasets.get("train") or self.load_split("train"))
        vocabularies, missing = {}, None
        for name, slot in ((name, slot) for name, slot in self.slots.items() if slot.has_vocabulary):
            try:
                if name in self._saved_vocabularies:
                    vocabularies[name] = self._saved_vocabularies[name]
                elif slot.vocabulary is not None:
                    vocabularies[name] = given_vocabulary(name, slot)
                elif (training := train()) is not None:
                    vocabularies[name] = vocabulary_from(slot, training.symbols[name])
                else:
                    raise FileNotFoundError("There is no train split.")
            except FileNotFoundError as error:  # a checkpoint is loaded only after setup
                vocabularies[name] = [slot.unknown]
                missing = f"The slot {name!r} has no vocabulary. {error} Give it one, a train split or a checkpoint."
        for split, dataset in datasets.items():
            dataset.use_vocabularies(vocabularies, self._labels(split) or ())
            dataset.unusable_reason = missing or dataset.unusable_reason
        self._vocabularies, self._spec = vocabularies, None

    def _check_usable(self, split: Split) -> None:
        if reason := getattr(self.dataset(split), "unusable_reason", None):
            raise ValueError(reason)

    def _cache_entry(self, split: Split, path: Path) -> CacheEntry:
        if not path.is_file():
            problem = "is a folder" if path.is_dir() else "does not exist"
            raise FileNotFoundError(
                f"{path.absolute()} {problem}. Set {split} to a JSON Lines, CSV, TSV or Parquet file."
            )
        # A list, because the order of the slots decides how a line that is an array is read.
        stored = (*INTEGER_FIELDS, "split", "lowercase")
        slots = [[name, *(getattr(slot, key) for key in stored)] for name, slot in self.slots.items()]
        options = {"slots": slots, "labels": self._labels(split)}
        return CacheEntry(self.cache_dir, "slots", version=FORMAT_VERSION, sources=[path], options=options)


def _checked_source(split: Split, source: Any) -> Path | Examples:
    if isinstance(source, str | Path):
        return Path(source).expanduser()
    is_map_style = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if not is_map_style or isinstance(source, IterableDataset) or (isinstance(source, dict) and 0 not in source):
        raise TypeError(
            f"{split} must be a file, a table, a list, or a dataset with __len__ and __getitem__ by position, "
            f"but got a {type(source).__name__}."
        )
    examples: Examples = source
    return examples
