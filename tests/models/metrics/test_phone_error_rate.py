import numpy as np
import pytest

from batchwell.datamodules.speech.phone_sets import PHONES, fold
from batchwell.models.metrics import PhoneErrorRate


def metric(scoring):
    return PhoneErrorRate(PHONES, [fold(phone, 39) for phone in PHONES], scoring)


def labels(*texts):
    return [[PHONES.index(phone) for phone in text.split()] for text in texts]


@pytest.mark.parametrize(
    ("scoring", "expected"),
    [
        ("kaldi", (2 + 1) / (6 + 1)),  # sil sil t ih ih sil
        ("speechbrain", (1 + 1) / (5 + 1)),  # sil t ih ih sil
        ("qcnn", (1 / 5 + 1 / 1) / 2),  # sil t q ih sil
    ],
)
def test_conventions(scoring, expected):
    assert metric(scoring)(labels("pau t ih h#", "z"), labels("h# tcl t q ix ih h#", "s")) == pytest.approx(expected)


def test_insertions_can_take_it_past_one_and_other_symbols_are_not_folded():
    assert PhoneErrorRate(["ao", "aa"])([[0, 0, 0], [0]], [[1], []]) == 4


@pytest.mark.parametrize("scoring", ["kaldi", "speechbrain", "qcnn"])
def test_shares_of_the_utterances_merge_into_exactly_the_whole(scoring):
    rng = np.random.default_rng(0)
    said, truth = ([rng.integers(61, size=rng.integers(40)).tolist() for _ in range(50)] for _ in range(2))
    whole, ranks = metric(scoring), [metric(scoring) for _ in range(3)]
    whole.update(said, truth)
    for rank, share in enumerate(ranks):
        share.update(said[rank::3], truth[rank::3])
    for share in ranks[1:]:
        ranks[0].merge_state(share)
    assert ranks[0].compute() == whole.compute()
