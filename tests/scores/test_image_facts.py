"""The rules of the image benchmarks, with no files and no Trainer."""

import pytest

from batchwell.scores.facts.images import ImageFacts

OWN = "These images are not a published benchmark."
THRESHOLD = "The binarization is 'threshold', which is another protocol."


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (ImageFacts("published"), []),
        (ImageFacts("published", "fixed"), []),
        (ImageFacts("published", "threshold"), [THRESHOLD]),
        (ImageFacts("published", "none"), ["The binarization is 'none', which is another protocol."]),
        (ImageFacts("published", shuffle_seed=123, published_shuffle_seed=123), []),
        (
            ImageFacts("published", "threshold", ("a", "b"), shuffle_seed=0, published_shuffle_seed=123),
            [
                "a is not the published file.",
                "b is not the published file.",
                "shuffle_seed=0 gives another split than the published one.",
                THRESHOLD,
            ],
        ),
        (ImageFacts("sample"), ["This is a sample of 5,000 of MNIST's training images."]),
        (ImageFacts("own", shuffle_seed=1), [OWN]),
        (ImageFacts("own", "threshold"), [OWN, THRESHOLD]),
    ],
)
def test_what_departs_in_all_splits(facts, expected):
    assert facts.departures() == expected


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (ImageFacts("published", val_size=10_000, train_size=50_000), {}),
        (
            ImageFacts("published", val_size=10_001, train_size=49_999),
            {"train": ["val_size=10001 holds out over a sixth of the training images."]},
        ),
        (ImageFacts("published", val_size=30_000), {}),
        (ImageFacts("own", val_size=9, train_size=1), {}),
    ],
)
def test_a_benchmarks_training_split_may_lose_a_sixth(facts, expected):
    assert facts.split_departures() == expected


def test_altered_files_lose_the_benchmarks_name():
    assert ImageFacts("published", "threshold").dataset_name("MNIST") == "MNIST"
    assert ImageFacts("published", altered_files=("a",)).dataset_name("MNIST") == "unverified images"
