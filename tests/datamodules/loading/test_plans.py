import numpy as np
import pytest

from batchwell.datamodules import FixedSize, LengthBudget
from batchwell.datamodules.loading.sampler import PlanSampler, SharedState


class OneRank(SharedState):
    def __init__(self, rank, world_size):
        super().__init__()
        self.place = (rank, world_size)

    def rank_and_world_size(self):
        return self.place


def shares(size, batching, world_size, *, split="train", epoch=0, drop_last=False):
    options = {"split": split, "seed": 3, "drop_last": drop_last}
    samplers = [PlanSampler(np.arange(size), batching, OneRank(r, world_size), **options) for r in range(world_size)]
    batches = [[request.indices for request in sampler.requests(epoch)] for sampler in samplers]
    assert list(map(len, batches)) == list(map(len, samplers))
    return batches


def in_plan_order(batches):
    return [rank[step] for step in range(len(batches[0])) for rank in batches if step < len(rank)]


@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
@pytest.mark.parametrize("batch_size", [1, 2, 3, 10])
def test_fixed_batches_cover_each_example_once_in_equal_steps(batch_size, world_size):
    for size in range(world_size, 100):
        evaluation = in_plan_order(shares(size, FixedSize(batch_size), world_size, split="val"))
        assert np.concatenate(evaluation).tolist() == list(range(size))
        assert all(0 < len(batch) <= batch_size for batch in evaluation)
        if -(-size // batch_size // world_size) * world_size > size:
            with pytest.raises(ValueError, match="drop_last"):
                shares(size, FixedSize(batch_size), world_size)
            continue
        batches = shares(size, FixedSize(batch_size), world_size)
        assert len({len(rank) for rank in batches}) == 1
        assert sorted(np.concatenate(in_plan_order(batches))) == list(range(size))


@pytest.mark.parametrize(
    ("size", "world_size", "drop_last", "sizes"),
    [
        (25, 1, False, [10, 10, 5]),
        (25, 1, True, [10, 10]),
        (50, 2, False, [10, 10, 10, 10, 5, 5]),
        (41, 2, False, [10, 10, 6, 5, 5, 5]),
        (59, 2, True, [10, 10, 10, 10]),
        (7, 3, False, [3, 2, 2]),
    ],
)
def test_only_the_last_batches_are_short(size, world_size, drop_last, sizes):
    assert list(map(len, in_plan_order(shares(size, FixedSize(10), world_size, drop_last=drop_last)))) == sizes


def test_drop_last_leaves_evaluation_whole_and_never_empties_training():
    assert len(np.concatenate(shares(25, FixedSize(10), 1, split="test", drop_last=True)[0])) == 25
    with pytest.raises(ValueError, match="drop_last leaves nothing"):
        shares(15, FixedSize(10), 2, drop_last=True)


@pytest.mark.parametrize("seed", range(40))
def test_a_length_budget_is_a_ceiling_with_a_constant_count(seed):
    rng = np.random.default_rng(seed)
    size, world_size = int(rng.integers(30, 300)), int(rng.integers(1, 5))
    lengths, max_frames, batch_size = rng.integers(0, 60, size), int(rng.integers(50, 400)), [None, 5][seed % 2]
    counts = set()
    for split, epoch in [("train", 0), ("train", 1), ("train", 2), ("val", 0)]:
        batches = shares(size, LengthBudget(lengths, max_frames, batch_size), world_size, split=split, epoch=epoch)
        flat = in_plan_order(batches)
        order = np.concatenate(flat).tolist()
        assert (sorted(order) if split == "train" else order) == list(range(size))
        assert all(len(batch) == 1 or len(batch) * lengths[batch].max() <= max_frames for batch in flat)
        assert max(map(len, flat)) <= (batch_size or size)
        counts |= {len(rank) for rank in batches if split == "train"}
    assert len(counts) == 1


def test_a_length_budget_changes_its_batches_each_epoch():
    budget = LengthBudget(np.random.default_rng(0).integers(90, 780, 3696), 10_000)
    first, second = ({frozenset(batch) for batch in shares(3696, budget, 1, epoch=epoch)[0]} for epoch in (0, 1))
    assert not first & second
