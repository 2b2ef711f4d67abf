"""Other ways to train than on one shuffle of the whole split: by weight, and within windows of shards."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwell.batch.containers import Ragged
from batchwell.datamodules.loading.dataset import Indices
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.loading.plan import FixedSize, Plan

Weights = NDArray[np.float64]


class Window(NamedTuple):
    """How many shards are shuffled together, and the number of examples in each shard, in the dataset's order."""

    num_shards: int
    examples_per_shard: Indices


class SampledBatches(FixedSize):
    """Batches of a fixed size, whose training examples may be drawn by weight and shuffled within windows of shards.

    Args:
        batch_size: The number of examples in a full batch.
        weights: One for each example of the dataset. An epoch still has as many examples as the split.
        window: The shards come in a random order, and each window of them is finished before the next starts.
    """

    def __init__(self, batch_size: int, weights: Weights | None = None, window: Window | None = None) -> None:
        super().__init__(batch_size)
        self.weights, self.window = weights, window

    @property
    def settings(self) -> dict[str, Any]:
        settings = super().settings
        if self.window:
            settings["shuffle_window"] = self.window.num_shards
        if self.weights is not None:
            settings["sampling weights"] = digest(self.weights)
        return settings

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
            num_shards, examples_per_shard = self.window
            window_of_shard = rng.permutation(len(examples_per_shard)) // num_shards
            window_of_example = window_of_shard.repeat(examples_per_shard)
            order = order[window_of_example[order].argsort(kind="stable")]
        return self.in_order(order)


def balancing_weights(labels: Ragged) -> Weights:
    """Each class shares a weight of 1 among its examples. So do the examples that have no class.

    Args:
        labels: The class numbers of each example.
    """
    classes, owners = labels.values.numpy(), np.arange(labels.batch_size).repeat(labels.lengths.numpy())
    weights = np.bincount(owners, 1 / np.bincount(classes)[classes], labels.batch_size)
    num_unlabelled = int(np.count_nonzero(weights == 0))
    return np.where(weights > 0, weights, 1 / max(num_unlabelled, 1))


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
