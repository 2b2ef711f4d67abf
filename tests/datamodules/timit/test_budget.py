import numpy as np
import pytest

from batchwell.datamodules import LengthBudget, TIMITDataModule
from batchwell.datamodules.speech.frame_floor import FrameFloor
from tests.support.helpers import ready

NUM_UTTERANCES = 3696


def timit_like_lengths(seed):
    """Frame counts with about TIMIT's mean of 305, deviation of 86 and range of 90 to 780."""
    return np.random.default_rng(seed).lognormal(5.683, 0.275, NUM_UTTERANCES).clip(90, 780).astype(np.int64)


def epoch(batching, number):
    plan = batching.shuffled(np.arange(NUM_UTTERANCES), np.random.default_rng(number))
    assert sorted(plan.order) == list(range(NUM_UTTERANCES))
    return [tuple(plan.batch(batch)) for batch in range(plan.num_batches)]


@pytest.mark.parametrize("seed", range(5))
def test_padding_is_at_most_four_percent_and_only_the_members_change(seed):
    lengths = timit_like_lengths(seed)
    epochs = [epoch(LengthBudget(lengths, 10_000), number) for number in range(4)]
    for batches in epochs:
        padded = [len(batch) * lengths[list(batch)].max() for batch in batches]
        assert max(padded) <= 10_000
        assert sum(padded) <= 1.04 * lengths.sum()
        assert len(batches) == len(epochs[0])
    assert not {*map(frozenset, epochs[0])} & {*map(frozenset, epochs[1])}


def test_the_floor_packs_once_within_pools_and_shuffles_the_batches():
    lengths = timit_like_lengths(0)
    first, second = (epoch(FrameFloor(lengths, 1000), number) for number in range(2))
    assert first != second
    assert sorted(first) == sorted(second)
    assert all(len({example // 200 for example in batch}) == 1 for batch in first)
    assert sum(len(batch) * lengths[list(batch)].max() < 1000 for batch in first) <= -(-NUM_UTTERANCES // 200)
    assert max(map(len, epoch(FrameFloor(lengths, 10_000, batch_size=5), 0))) == 5


@pytest.mark.parametrize("rule", ["ceiling", "floor"])
def test_the_datamodule_follows_its_closing_rule(corpus, rule):
    batches = list(ready(TIMITDataModule(corpus, max_frames=300, closing_rule=rule)).train_dataloader())
    assert sorted(index for batch in batches for index in batch["index"].tolist()) == list(range(16))
    padded = sorted(batch["features_mask"].numel() for batch in batches)
    assert padded[-1] <= 300 if rule == "ceiling" else padded[1] >= 300


def test_a_longer_utterance_goes_alone_with_a_warning(corpus):
    with pytest.warns(UserWarning, match="longer than max_frames=20"):
        loader = ready(TIMITDataModule(corpus, max_frames=20)).train_dataloader()
    assert [len(batch["id"]) for batch in loader] == [1] * 16


def test_batches_can_have_a_fixed_size(corpus):
    loader = ready(TIMITDataModule(corpus, max_frames=None, batch_size=6)).train_dataloader()
    assert [len(batch["id"]) for batch in loader] == [6, 6, 4]
