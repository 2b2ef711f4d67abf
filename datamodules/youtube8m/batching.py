"""Other ways to train than on one shuffle of the whole split."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwell.datamodules.loading.dataset import Indices
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.loading.plan import FixedSize, Plan

Weights = NDArray[np.float64]


class Window(NamedTuple):
    """How many shards are shuffled together, and each shard's number of examples."""

    size: int
    examples_per_shard: Indices


class VideoBatching(FixedSize):
    """Batches of a fixed size, from examples that may be drawn by weight and shuffled within windows of shards."""

    def __init__(self, batch_size: int, weights: Weights | None, window: Window | None) -> None:
        super().__init__(batch_size)
        self.weights, self.window = weights, window

    @property
    def settings(self) -> dict[str, Any]:
        settings = super().settings | ({"shuffle_window": self.window.size} if self.window else {})
        return settings if self.weights is None else settings | {"sampling weights": digest(self.weights)}

    def draw(self, examples: Indices, rng: np.random.Generator) -> Indices:
        if self.weights is None:
            return examples
        # Evenly spaced draws: an example comes as often as its weight says, rounded up or down at random.
        order = rng.permutation(examples[self.weights[examples] > 0])
        if not len(order):
            raise ValueError("Every training example has the weight 0. Check sample_weights and train_subset.")
        ends = self.weights[order].cumsum()
        points = (rng.random() + np.arange(len(examples))) * (ends[-1] / len(examples))
        return np.asarray(order[ends[:-1].searchsorted(points, "right")])

    def shuffled(self, examples: Indices, rng: np.random.Generator) -> Plan:
        order = rng.permutation(examples)
        if self.window:
            size, counts = self.window
            order = order[(rng.permutation(len(counts)) // size).repeat(counts)[order].argsort(kind="stable")]
        return self.in_order(order)


def balancing_weights(classes: Indices, owners: Indices, num_examples: int) -> Weights:
    """Each class shares a weight of 1 among its examples. So do the examples that have no class."""
    weights = np.bincount(owners, 1 / np.bincount(classes)[classes], num_examples)
    return np.where(weights > 0, weights, 1 / max(int((weights == 0).sum()), 1))


def checked_weights(given: Any, num_examples: int) -> Weights:
    """The option `sample_weights`, from numbers or a `.npy` file of them."""
    try:
        weights = np.asarray(np.load(given) if isinstance(given, str) else given, np.float64)
    except (ValueError, TypeError, EOFError) as error:
        raise ValueError(f"sample_weights must be numbers, or a .npy file of them, not {given!r:.80}.") from error
    if weights.shape != (num_examples,) or not (np.isfinite(weights).all() and weights.min() >= 0):
        raise ValueError(
            f"sample_weights must be {num_examples:,} finite numbers from 0, one per example of train_dataset, "
            f"but has the shape {list(weights.shape)} or other values."
        )
    return weights
