"""The score of YouTube-8M Segments, and the ranking that it and a submission rest on."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from batchwell.errors.arguments import whole_number
from batchwell.models.metrics.counting import CountingMetric
from batchwell.models.metrics.youtube8m import sortable_bits

MAX_SEGMENTS = 100_000

_INDEX_BITS = 31
_LAST_INDEX = 2**_INDEX_BITS - 1
_CLASSES_PER_EXCHANGE = 16


def ranking_keys(scores: Tensor, index: Tensor) -> Tensor:
    """One int64 for each score `[B, C]`. A higher score has a higher key, and of equal ones the earlier example has."""
    return sortable_bits(scores).bitwise_left_shift_(_INDEX_BITS).add_(_LAST_INDEX - index[:, None])


def index_of(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """The examples that these keys are of."""
    return np.asarray(_LAST_INDEX - (keys & _LAST_INDEX))


class ClassRanking:
    """Each class's `limit` best examples. However many it sees, it holds about 10 bytes per class and place."""

    def __init__(self, num_classes: int, limit: int) -> None:
        self.limit = limit
        self._keys, self._size = np.empty((num_classes, 0), np.int64), 0

    def add(self, keys: Tensor) -> None:
        """Takes the `ranking_keys` of a batch."""
        spare = self.limit // 4 + 1
        for part in keys.cpu().split(spare):
            if self._keys.shape[1] < min(self._size + len(part), self.limit + spare):
                # The last step is a large one, so that the old array is small beside the new.
                room = 2 * (self._size + len(part))
                kept = self._keys[:, : self._size]
                self._keys = np.empty((len(kept), room if 4 * room < self.limit else self.limit + spare), np.int64)
                self._keys[:, : self._size] = kept
            if self._size + len(part) > self._keys.shape[1]:
                for row in self._keys[:, : self._size]:
                    row[: self.limit] = np.partition(row, -self.limit)[-self.limit :]
                self._size = self.limit
            self._keys[:, self._size : self._size + len(part)] = part.numpy().T
            self._size += len(part)

    def best(self, *, across_ranks: bool = True) -> Iterator[NDArray[np.int64]]:
        """Yields each class's best keys over all ranks, best first. Every rank must take all of them."""
        for first in range(0, len(self._keys), _CLASSES_PER_EXCHANGE):
            parts = [self._keys[first : first + _CLASSES_PER_EXCHANGE, : self._size]]
            if across_ranks and dist.is_available() and dist.is_initialized():
                own, parts = parts[0], parts * dist.get_world_size()
                dist.all_gather_object(parts, own)
            yield from np.sort(np.concatenate(parts, 1))[:, ::-1][:, : self.limit]


class SegmentMetrics(CountingMetric):
    """MAP@100,000 as in Google's starter code, whatever the batch size, the order and the number of ranks.

    For each class it ranks all segments, keeps the best `limit`, and only then drops those in which the class was not
    rated. The average precision divides by all of the class's positive ratings. `compute` gives `map`, the mean over
    the classes that have any. Of equal scores, the earlier segment ranks higher.

    Args:
        num_classes: The width of the scores.
        limit: How many segments count for a class.
    """

    higher_is_better = True

    ratings: list[Tensor] | Tensor

    def __init__(self, num_classes: int = 1000, limit: int = MAX_SEGMENTS) -> None:
        super().__init__()
        self.num_classes, self.limit = whole_number("num_classes", num_classes), whole_number("limit", limit)
        self.add_state("ratings", [], dist_reduce_fx="cat")
        self._ranking = ClassRanking(num_classes, limit)

    def update(self, scores: Tensor, labels: Tensor, rated: Tensor, index: Tensor) -> None:
        """Takes probabilities, multi-hot labels and rated classes, each `[B, num_classes]`, and the batch's `index`."""
        if not scores.shape == labels.shape == rated.shape == (len(index), self.num_classes):
            raise ValueError(
                f"Got scores {list(scores.shape)}; expected them, labels and rated as [B, {self.num_classes}]."
            )
        if scores.isnan().any():
            raise ValueError("The scores hold NaN, which has no rank. Training has probably diverged.")
        keys, places = ranking_keys(scores, index), rated.nonzero(as_tuple=True)
        self._ranking.add(keys)
        assert isinstance(self.ratings, list)
        self.ratings.append(torch.stack([places[1], keys[places], labels[places].long()], 1))

    def forward(self, *batch: Tensor) -> dict[str, Tensor]:
        """Adds a batch and returns its own score. torchmetrics' way to do so would lose the ranking."""
        self.update(*batch)
        alone = SegmentMetrics(self.num_classes, self.limit).to(self.device)
        alone.update(*batch)
        return {"map": alone._mean(alone._table(across_ranks=False))}

    def reset(self) -> None:
        super().reset()
        self._ranking = ClassRanking(self.num_classes, self.limit)

    def compute(self) -> dict[str, Tensor]:
        return {"map": self._mean(self._table())}

    def class_table(self) -> dict[str, list[Any]]:
        """Each class's number of `positives` and its `ap`, which is None without any. Call it on every rank."""
        with self.sync_context():
            return self._table()

    def _mean(self, table: dict[str, list[Any]]) -> Tensor:
        precisions = [each for each in table["ap"] if each is not None]
        return torch.tensor(np.mean(precisions or [0]), dtype=torch.float32, device=self.device)

    def _table(self, *, across_ranks: bool = True) -> dict[str, list[Any]]:
        parts = self.ratings if isinstance(self.ratings, list) else [self.ratings]
        ratings = np.concatenate([np.empty((0, 3), np.int64), *(part.cpu().numpy() for part in parts)])
        ratings = ratings[np.lexsort([-ratings[:, 1], ratings[:, 0]])]
        table: dict[str, list[Any]] = {"positives": [], "ap": []}
        by_class = np.split(ratings, ratings[:, 0].searchsorted(np.arange(1, self.num_classes)))
        for own, best in zip(by_class, self._ranking.best(across_ranks=across_ranks), strict=True):
            places = np.flatnonzero(own[own[:, 1] >= best.min(initial=np.iinfo(np.int64).max), 2]) + 1
            table["positives"].append(positives := int(own[:, 2].sum()))
            table["ap"].append(float((np.arange(1, len(places) + 1) / places).sum()) / positives if positives else None)
        return table
