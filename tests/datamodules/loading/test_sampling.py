import numpy as np
import pytest

from batchwell import Ragged
from batchwell.datamodules.loading.sampling import SampledBatches, Window, balancing_weights


def test_each_class_and_the_unlabelled_examples_share_a_weight_of_one():
    labels = Ragged.from_lengths(np.array([0, 0, 4, 0]), [1, 2, 0, 1, 0])
    assert balancing_weights(labels) == pytest.approx([1 / 3, 4 / 3, 1 / 2, 1 / 3, 1 / 2])


@pytest.mark.parametrize("seed", range(5))
def test_an_example_comes_as_often_as_its_weight_says_within_one(seed):
    rng = np.random.default_rng(seed)
    weights = rng.random(50) ** 4
    counts = np.bincount(SampledBatches(8, weights).draw(np.arange(50), rng), minlength=50)
    assert counts.sum() == 50
    assert (abs(counts - 50 * weights / weights.sum()) < 1).all()


def test_a_window_of_one_shard_keeps_each_shard_together():
    sizes = np.array([4, 0, 7, 1, 5])
    order = SampledBatches(3, window=Window(1, sizes)).shuffled(np.arange(17), np.random.default_rng(0)).order
    assert sorted(order) == list(range(17))
    assert np.count_nonzero(np.diff(np.arange(5).repeat(sizes)[order])) == 3
