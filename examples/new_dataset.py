"""A new dataset in one file. Shuffling, ranks, resume, workers, transforms and `spec` come from the base class."""

from pathlib import Path
from typing import Unpack

import numpy as np
import torch

from batchwell import Batch
from batchwell.datamodules import BaseDataModule, BatchDataset, Indices, LoaderOptions, Split


class Table(BatchDataset):
    """Rows of numbers whose last column is the target."""

    def __init__(self, path: Path) -> None:
        self.rows = np.loadtxt(path, np.float32, delimiter=",", ndmin=2, encoding="utf-8-sig")

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, indices: Indices) -> Batch:
        rows = torch.from_numpy(self.rows[indices])
        return {"features": rows[:, :-1], "target": rows[:, -1]}


class TableDataModule(BaseDataModule):
    """Serves `train.csv`, `val.csv` and `test.csv`.

    Args:
        data_dir: The folder that holds them.
    """

    def __init__(self, data_dir: str | Path, **loader: Unpack[LoaderOptions]) -> None:
        super().__init__(**loader)
        self.data_dir = Path(data_dir).expanduser()

    def load_split(self, split: Split) -> Table:
        return Table(self.data_dir / f"{'test' if split == 'predict' else split}.csv")
