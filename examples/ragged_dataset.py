"""A dataset of sequences: parsed once into a cache, batched by length, and classified by a reference model.

Each line of `train.txt`, `val.txt` and `test.txt` is a class number and then a series of any length.
`docs/new-dataset.md` shows how to train on it.
"""

from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from batchwell import Batch
from batchwell.datamodules import (
    ArrayWriter,
    BaseDataModule,
    BatchDataset,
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
        self._entry(split).build(lambda folder: write_cache(self._source(split), folder, self.num_classes))

    def load_split(self, split: Split) -> Series:
        return Series(self._entry(split).open())

    def steps(self, split: Split) -> Steps:
        return Steps(before=[Normalize(**self._statistics(), field="series")], decode=[Pad()])

    def describe(self) -> dict[str, Any]:
        return {
            "slots": {"series": Slot("dense", 1, levels=1), "label": Slot("index", self.num_classes)},
            "statistics": self._statistics(),
            "protocol": {"dataset": "series", "departures": ["This is not a published benchmark."]},
        }

    def apply_saved_spec(self, spec: dict[str, Any]) -> None:
        self.saved_statistics = spec["statistics"]

    def _statistics(self) -> dict[str, float]:
        if self.saved_statistics or "train" not in self.datasets:
            return self.saved_statistics or {"mean": 0.0, "std": 1.0}  # until a checkpoint brings its own
        values = self.train_dataset.values.array
        return {"mean": float(values.mean()), "std": float(values.std())}

    def _source(self, split: Split) -> Path:
        return self.data_dir / f"{'test' if split == 'predict' else split}.txt"

    def _entry(self, split: Split) -> CacheEntry:
        return CacheEntry(self.cache_dir, "series", version=1, sources=[self._source(split)], options=self.num_classes)
