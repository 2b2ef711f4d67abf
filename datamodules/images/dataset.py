"""The dataset of the image datamodules."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from batchwell.batch.containers import Batch
from batchwell.datamodules.loading.dataset import BatchDataset, Indices
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.loading.keys import Keys, content_keys, row_keys
from batchwell.datamodules.storage.arrays import MappedArray
from batchwell.transforms.images import unit_grey

Columns = Mapping[str, NDArray[Any] | MappedArray]

_ROWS_AT_ONCE = 4096
_PIXELS_A_READ = 640_000  # 800 digits, which stay in a CPU's cache until they are used


class ImageDataset(BatchDataset):
    """Some rows of parallel arrays, one of which is `image`.

    `dataset[i]["image"]` is float32 in [0, 1] and not yet binarized. A whole batch keeps the stored type.

    Args:
        columns: The arrays by field name. Images `[N, H, W]` get a channel axis.
        rows: The rows that make up this split, in its order; by default all.
        sorted_by_class: See `BatchDataset`.
        origin: The name of a published part, whose images are told apart by row, since some may look alike.
    """

    def __init__(
        self, columns: Columns, rows: Indices | None = None, *, sorted_by_class: bool = False, origin: str = ""
    ) -> None:
        self.columns = columns
        self.sorted_by_class, self.origin = sorted_by_class, origin
        images = self._column("image")
        self.rows = np.arange(len(images)) if rows is None else rows
        self.image_shape = (1, *images.shape[1:]) if images.ndim == 3 else images.shape[1:]
        self.watched_files = [column.path for column in columns.values() if isinstance(column, MappedArray)]
        self.read_together = _PIXELS_A_READ // math.prod(self.image_shape)
        for name in columns:
            if (count := len(self._column(name))) != len(images):
                raise ValueError(f"There are {len(images)} images but {count} of {name!r}; the files do not match.")

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, indices: Indices) -> Batch:
        rows = self.rows[indices]
        arrays = {name: self._column(name).take(rows, axis=0) for name in self.columns}
        arrays["image"] = arrays["image"].reshape(len(rows), *self.image_shape)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def __getitem__(self, index: int) -> dict[str, Any]:
        example = super().__getitem__(index)
        return {**example, "image": unit_grey(example["image"])}

    @cached_property
    def mean(self) -> NDArray[np.float64]:
        """Each pixel's mean grey value, in [0, 1]."""
        images = self._column("image")
        total = sum(images[rows].sum(axis=0, dtype=np.float64) for rows in self._row_blocks())
        return np.reshape(total / (len(self) * (255 if images.dtype == np.uint8 else 1)), self.image_shape)

    @cached_property
    def fingerprint(self) -> str:
        images = self._column("image")
        return digest(*(digest(images[rows]).encode() for rows in self._row_blocks()))

    @cached_property
    def example_keys(self) -> Keys:
        if self.origin:
            return row_keys(self.origin, self.rows)
        return np.concatenate([content_keys(self._column("image")[rows]) for rows in self._row_blocks()])

    @property
    def label_digest(self) -> str:
        """A digest of the columns beside the images."""
        return digest(*(self._column(name)[self.rows] for name in self.columns if name != "image"))

    def _column(self, name: str) -> NDArray[Any]:
        column = self.columns[name]
        return column.array if isinstance(column, MappedArray) else column

    def _row_blocks(self) -> list[Indices]:
        return [self.rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(self), _ROWS_AT_ONCE)]
