"""A datamodule as the manual of version 0.2.0 taught: its own cache format, and statistics by `apply_saved_spec`."""

from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from batchwell import Batch
from batchwell.datamodules import (
    ArrayWriter,
    BaseDataModule,
    BatchDataset,
    Batching,
    CacheEntry,
    Indices,
    LoaderOptions,
    MappedArray,
    Split,
    Steps,
    data_folder,
    digest,
    gather_ragged,
)
from batchwell.datamodules.formats.text import read_lines
from batchwell.transforms import Normalize, Pad, Slot


def write_cache(source: Path, folder: Path, num_classes: int) -> None:
    """Lays all series end to end, holding one at a time."""
    values, offsets, labels = ArrayWriter(folder / "values.npy"), [0], []
    for number, line in read_lines(source):
        label, *series = line.split()
        if not (label.isdecimal() and int(label) < num_classes and series):
            raise ValueError(f"{source}, line {number}: expected a class below {num_classes}, then numbers.")
        values.append(np.array(series, np.float32)[:, None])
        offsets.append(values.length)
        labels.append(int(label))
    np.savez(folder / "rows.npz", offsets=offsets, labels=labels)


class Series(BatchDataset):
    """The fields `series`, ragged float32 `[T, 1]`, and `label`."""

    def __init__(self, folder: Path) -> None:
        self.values = MappedArray(folder / "values.npy")
        with np.load(folder / "rows.npz") as rows:
            self.offsets, self.labels = rows["offsets"], rows["labels"]
        self.lengths = np.diff(self.offsets)
        self.fingerprint = digest(self.values.array, self.offsets, self.labels)

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, indices: Indices) -> Batch:
        series = gather_ragged(self.values.array, self.offsets, indices)
        return {"series": series, "label": torch.from_numpy(self.labels[indices])}


class SeriesDataModule(BaseDataModule):
    """Padded series, normalised by the training split's statistics.

    Args:
        data_dir: The folder of the three files; by default `BATCHWELL_DATA`.
        num_classes: The number of classes.
        max_frames: The ceiling on a batch's size times its longest length.
    """

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        num_classes: int,
        max_frames: int = 500,
        **loader: Unpack[LoaderOptions],
    ) -> None:
        super().__init__(**loader)
        self.data_dir, self.num_classes, self.max_frames = data_folder(data_dir), num_classes, max_frames
        self.saved_statistics: dict[str, float] | None = None

    def prepare_split(self, split: Split) -> None:
        # Without a checkpoint, the other splits need the statistics of the training split.
        for needed in (split, "train") if self._source("train").exists() else (split,):
            write = partial(write_cache, self._source(needed), num_classes=self.num_classes)
            self._entry(needed).build(write)

    def load_split(self, split: Split) -> Series:
        return Series(self._entry(split).open())

    def steps(self, split: Split) -> Steps:
        statistics = self._statistics()
        return Steps(before=[Normalize(**statistics, field="series")] if statistics else [], decode=[Pad()])

    def batching(self, split: Split, batch_size: int | None) -> Batching:
        if not self._statistics():  # refused only here, since `spec` is read before a checkpoint is loaded
            raise ValueError(
                f"The statistics come from a checkpoint or from {self._source('train')}; there is neither."
            )
        return super().batching(split, batch_size)

    def describe(self) -> dict[str, Any]:
        return {
            "slots": {"series": Slot("dense", 1, levels=1), "label": Slot("index", self.num_classes)},
            "statistics": self._statistics(),
            "protocol": {"dataset": "series", "departures": ["This is not a published benchmark."]},
        }

    def apply_saved_spec(self, spec: dict[str, Any]) -> None:
        self.saved_statistics = spec["statistics"]

    def _statistics(self) -> dict[str, float] | None:
        if self.saved_statistics or not self._source("train").exists():
            return self.saved_statistics
        values = MappedArray(self._entry("train").open() / "values.npy").array
        return {"mean": float(values.mean()), "std": float(values.std())}

    def _source(self, split: Split) -> Path:
        return self.data_dir / f"{'test' if split == 'predict' else split}.txt"

    def _entry(self, split: Split) -> CacheEntry:
        return CacheEntry(self.cache_dir, "series", version=1, sources=[self._source(split)], options=self.num_classes)
