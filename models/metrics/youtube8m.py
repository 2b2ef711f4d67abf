"""YouTube-8M's official scores (GAP, Hit@1, PERR and mAP), and AudioSet's."""

from collections.abc import Iterator
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchwell.errors.arguments import whole_number
from batchwell.models.metrics.counting import CountingMetric, joined_state
from batchwell.models.metrics.ranking import NAN_HAS_NO_RANK, best_classes, sortable_bits

# A kept prediction is one int64: its class, then 32 bits that sort as its score does, then whether it is true.
_CLASS_SHIFT = 33
_MERGED_ENTRIES = 1 << 21


class YouTube8MMetrics(CountingMetric):
    """The scores of Google's starter code, whatever the batch size, the order and the number of ranks.

    `update` takes probabilities and multi-hot labels, both `[B, num_classes]`. `compute` gives a dict:

    - `gap`: the average precision of all videos' top predictions, pooled, against all true labels.
    - `hit_at_1`: the share of videos whose best class is true.
    - `perr`: the share of a video's m best classes that are true and score above 0, m being its number of labels.
    - `map`: the mean average precision of the classes that occur, as in the starter since May 2019; 0 if none does.
    - `map_all_classes`: the same with absent classes counted as 0, as in Paddle and the earlier starter.

    Predictions with equal scores share the precision at the end of their tie, where the starter shuffles them. Each
    video takes `8 * top_k` bytes.

    Args:
        num_classes: The width of the scores.
        top_k: How many predictions of each video count for GAP and mAP.
    """

    higher_is_better = True

    kept: list[Tensor] | Tensor
    videos: Tensor
    first_hits: Tensor
    class_positives: Tensor
    hits_by_label_count: Tensor

    def __init__(self, num_classes: int = 3862, top_k: int = 20) -> None:
        super().__init__()
        self.num_classes, self.top_k = whole_number("num_classes", num_classes), whole_number("top_k", top_k)
        self.add_state("kept", [], dist_reduce_fx="cat")
        self._add_counters(
            videos=(), first_hits=(), class_positives=(num_classes,), hits_by_label_count=(num_classes + 1,)
        )

    def update(self, scores: Tensor, labels: Tensor) -> None:
        if scores.shape != labels.shape or scores.shape[1:] != (self.num_classes,):
            raise ValueError(
                f"Got scores {list(scores.shape)} and labels {list(labels.shape)}; "
                f"expected both [B, {self.num_classes}]."
            )
        labels = labels.bool()
        label_counts = labels.sum(1)
        # The one wait for the device: PERR looks as deep as the longest list of labels.
        depth, broken = torch.stack([label_counts.max(), scores.isnan().any()]).tolist()
        if broken:
            raise ValueError(NAN_HAS_NO_RANK)
        classes = best_classes(scores, max(self.top_k, depth))
        scores, hits = scores.gather(1, classes), labels.gather(1, classes)

        within_count = torch.arange(classes.shape[1], device=classes.device) < label_counts[:, None]
        self.hits_by_label_count.index_add_(0, label_counts, (hits & within_count & (scores > 0)).sum(1))
        self.first_hits += hits[:, 0].sum()
        self.class_positives += labels.sum(0)
        self.videos += len(labels)
        packed = (classes << _CLASS_SHIFT) | (sortable_bits(scores) << 1) | hits
        self._keep(packed[:, : self.top_k].flatten().clone())

    def _keep(self, part: Tensor) -> None:
        # Thousands of small tensors, left between each batch's large ones, would fragment the heap to gigabytes.
        assert isinstance(self.kept, list)
        while self.kept and len(self.kept[-1]) <= min(2 * len(part), _MERGED_ENTRIES):
            part = torch.cat([self.kept.pop(), part])
        self.kept.append(part)

    def class_table(self) -> dict[str, list[Any]]:
        """Each class's number of `positives` and its `ap`, which is None without any. Call it on every rank."""
        with self.sync_context():
            positives, precisions = self.class_positives.cpu().numpy(), self._average_precisions(*self._entries())
        return {"positives": positives.tolist(), "ap": np.where(positives > 0, precisions, None).tolist()}  # type: ignore[call-overload]

    def _entries(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The sorted classes and scores of all kept predictions, and of the true ones."""
        kept = joined_state(self.kept)
        true = np.sort(kept[kept.astype(np.uint8) & 1 == 1] >> 1)
        kept >>= 1
        kept.sort()
        return kept, true

    def _by_class(self, *entries: NDArray[np.int64]) -> Iterator[tuple[NDArray[np.int64], ...]]:
        borders = np.arange(1, self.num_classes) << (_CLASS_SHIFT - 1)
        return zip(*(np.split(keys, keys.searchsorted(borders)) for keys in entries), strict=True)

    def _average_precisions(self, kept: NDArray[np.int64], true: NDArray[np.int64]) -> NDArray[np.float64]:
        sums = np.array([_precision_sum(*pair) for pair in self._by_class(kept, true)])
        return np.asarray(sums / self.class_positives.cpu().numpy().clip(1))

    def compute(self) -> dict[str, Tensor]:
        scores = self._scores().items()
        return {name: torch.tensor(value, dtype=torch.float32, device=self.device) for name, value in scores}

    def _scores(self) -> dict[str, float]:
        kept, true = self._entries()
        positives, per_class = self.class_positives.cpu().numpy(), self._average_precisions(kept, true)
        pooled = _precision_sum(kept.astype(np.uint32), true.astype(np.uint32))  # the cast drops the class
        videos = max(int(self.videos), 1)
        return {
            "gap": pooled / max(positives.sum(), 1),
            "hit_at_1": int(self.first_hits) / videos,
            "perr": (self.hits_by_label_count.cpu().numpy()[1:] / np.arange(1, self.num_classes + 1)).sum() / videos,
            "map": per_class.sum() / max(np.count_nonzero(positives), 1),
            "map_all_classes": per_class.mean(),
        }


class AudioSetMetrics(YouTube8MMetrics):
    """AudioSet's scores, in which every class of every clip counts. `update` is as in `YouTube8MMetrics`.

    - `map`: the mean of the classes' average precisions.
    - `auc`: the mean of the areas under the classes' ROC curves.
    - `d_prime`: the square root of 2 times the normal quantile of `auc`.

    A class is left out of the means if no clip has it, and out of `auc` also if every clip has it. Ties are treated as
    by scikit-learn. Each clip takes `8 * num_classes` bytes.
    """

    def __init__(self, num_classes: int = 527) -> None:
        super().__init__(num_classes, num_classes)

    def _scores(self) -> dict[str, float]:
        kept, true = self._entries()
        areas = [_roc_area(*pair) for pair in self._by_class(kept, true) if 0 < len(pair[1]) < len(pair[0])]
        auc = float(np.mean(areas)) if areas else 0.5
        return {
            "map": self._average_precisions(kept, true).sum() / max(int(self.class_positives.count_nonzero()), 1),
            "auc": auc,
            "d_prime": 2**0.5 * NormalDist().inv_cdf(min(max(auc, 1e-9), 1 - 1e-9)),
        }


def _precision_sum(ranked: NDArray[np.integer], true: NDArray[np.integer]) -> float:
    """The sum, over the true entries, of the precision among all entries that score as high. Sorts both in place."""
    ranked.sort()
    true.sort()
    return float(((len(true) - true.searchsorted(true)) / (len(ranked) - ranked.searchsorted(true))).sum())


def _roc_area(ranked: NDArray[np.int64], true: NDArray[np.int64]) -> float:
    """The share of pairs of a true and a false entry in which the true one scores higher. A tie counts half."""
    below = (ranked.searchsorted(true, "left") + ranked.searchsorted(true, "right")).sum() / 2
    return float(below - len(true) ** 2 / 2) / (len(true) * (len(ranked) - len(true)))
