"""Datasets that are read a whole batch at a time."""

import operator
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from batchwell.batch import Batch, Ragged, Sparse

Indices = NDArray[np.int64]


class BatchDataset(Dataset[dict[str, Any]], ABC):
    """A map-style dataset that can also give many examples in one call.

    Attributes:
        lengths: Each example's length, where they differ; what a length budget plans by.
        sorted_by_class: Whether evaluation should visit the examples in a fixed shuffled order, so
            that a prefix of the batches is a fair sample.
        read_ahead: How many batches a loader without workers reads ahead, on as many threads.
            That pays only if `read` is slow and releases the GIL.
        read_together: How many examples a loader without workers may read in one call, to cut into several batches.
            That pays if much of the cost of `read` is the same for any number. The fields must be tensors, lists or
            `Ragged` of one level, and neither they nor the datamodule's own host steps may depend on the
            rest of an example's batch.
    """

    lengths: Indices | None = None
    sorted_by_class = False
    read_ahead = 0
    read_together = 0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: Indices) -> Batch:
        """Returns the fields of these examples, compact and ragged, in memory that nothing else will write to."""

    @property
    def fingerprint(self) -> str:
        """Tells this data from other data of the same size, wherever its files lie. A resume compares it."""
        return ""

    def batch(self, indices: Indices) -> Batch:
        """Returns the fields of these examples, and their `index`."""
        return {**self.read(indices), "index": torch.from_numpy(indices.astype(np.int64))}

    def __getitem__(self, index: int) -> dict[str, Any]:
        index, size = operator.index(index), len(self)
        if not -size <= index < size:
            raise IndexError(f"There is no example {index} in a dataset of {size}.")
        fields = self.batch(np.array([index % size])).items()
        return {name: (field.to_list() if isinstance(field, Ragged | Sparse) else field)[0] for name, field in fields}
