"""A datamodule for any data that slots can describe."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from torch.utils.data import IterableDataset

from batchwell.arguments import whole_number
from batchwell.batch import Batch
from batchwell.datamodules.base import BaseDataModule
from batchwell.datamodules.loading.dataset import BatchDataset
from batchwell.datamodules.loading.pipeline import Steps
from batchwell.datamodules.loading.plan import Batching, FixedSize
from batchwell.datamodules.options import LoaderOptions, Split
from batchwell.datamodules.slots.cache import FORMAT_VERSION, StoredSlots, write_columns
from batchwell.datamodules.slots.picture import draw_slots
from batchwell.datamodules.slots.sources import CollatedDataset, Examples, collate_json_lines
from batchwell.datamodules.storage.cache import CacheEntry
from batchwell.transforms.pad import Pad
from batchwell.transforms.slot import Slots, parse_slots

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SlotDataModule(BaseDataModule):
    """Your own examples, checked against slots, in batches that repeat, resume and split over ranks exactly.

    A split is a JSON Lines file, a list or any map-style dataset; an example is what `Collate` takes. A file is checked
    once and cached as arrays. A batch has one entry per slot, and `index`.

    Args:
        slots: The fields of an example, by name.
        train: The training examples.
        val: The validation examples.
        test: The test examples.
        predict: The examples to predict, by default those of `test`. Slots that the first one lacks, such as the label,
            are left out.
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
        self.sources = {split: _source(split, source) for split, source in given.items() if source is not None}
        if not self.sources:
            raise ValueError("SlotDataModule has no data. Give it at least one of train, val, test and predict.")
        self.max_frames = None if max_frames is None else whole_number("max_frames", max_frames)
        sequences = [name for name, slot in self.slots.items() if slot.levels]
        self.length_slot = length_slot or next(iter(sequences), None)
        if (length_slot or max_frames) and self.length_slot not in sequences:
            raise ValueError(
                f"Batching by length needs length_slot to be one of the sequence slots, {sequences}, "
                f"but it is {length_slot!r}. A sequence has levels=1 or 2."
            )
        self.pad = pad

    def prepare_split(self, split: Split) -> None:
        split = self._source_split(split)
        if isinstance(path := self.sources.get(split), Path):
            batches = collate_json_lines(path, self.slots, partial=split == "predict")
            self._cache_entry(split, path).build(lambda folder: write_columns(folder, batches))

    def load_split(self, split: Split) -> BatchDataset | None:
        split = self._source_split(split)
        source = self.sources.get(split)
        if isinstance(source, Path):
            stored = StoredSlots(self._cache_entry(split, source).open(), self.slots, self.length_slot)
            stored.watched_files = [source]
            return stored
        length_slot = self.length_slot if self.max_frames else None
        return None if source is None else CollatedDataset(source, self.slots, split, length_slot)

    def steps(self, split: Split) -> Steps:
        return Steps(decode=[Pad()] if self.pad else [])

    def batching(self, split: Split, batch_size: int | None) -> Batching:
        if self.dataset(split).lengths is None:  # examples to predict need not have the length slot
            return FixedSize(batch_size or self.default_batch_size)
        return super().batching(split, batch_size)

    def describe(self) -> dict[str, Any]:
        protocol = {"dataset": "slots", "departures": ["These are the user's own examples, not a published benchmark."]}
        return {"slots": self._plain_slots(), "protocol": protocol}

    def draw(self, batch: Batch, figure: "Figure") -> None:
        draw_slots(batch, self.slots, figure)

    def _source_split(self, split: Split) -> Split:
        return "test" if split == "predict" and split not in self.sources else split

    def _plain_slots(self) -> dict[str, dict[str, Any]]:
        return {name: asdict(slot) for name, slot in self.slots.items()}

    def _cache_entry(self, split: Split, path: Path) -> CacheEntry:
        if not path.is_file():
            problem = "is a folder" if path.is_dir() else "does not exist"
            raise FileNotFoundError(f"{path.absolute()} {problem}. Set {split} to a JSON Lines file.")
        # A list, because the order of the slots decides how a line that is an array is read.
        options = {"slots": list(self._plain_slots().items()), "partial": split == "predict"}
        return CacheEntry(self.cache_dir, "slots", version=FORMAT_VERSION, sources=[path], options=options)


def _source(split: Split, source: Any) -> Path | Examples:
    if isinstance(source, str | Path):
        return Path(source).expanduser()
    is_map_style = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if not is_map_style or isinstance(source, IterableDataset) or (isinstance(source, dict) and 0 not in source):
        raise TypeError(
            f"{split} must be a JSON Lines file, a list, or a dataset with __len__ and __getitem__ by position, "
            f"but got a {type(source).__name__}."
        )
    examples: Examples = source
    return examples
