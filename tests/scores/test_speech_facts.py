"""The rules of the speech benchmarks, as a table of facts and the sentences that follow from them."""

import pytest

from batchwell.scores.facts.speech import (
    AN4_DIGESTS,
    AN4Facts,
    CorpusFacts,
    FuelFacts,
    RecordingCounts,
    TimitFacts,
)

WHOLE, PARTIAL = (3696, 400, 192), (3695, 400, 192)
ALL, FEWER = RecordingCounts(130, 130), RecordingCounts(1300, 100)
TRAIN, TEST = AN4_DIGESTS["train"], AN4_DIGESTS["test"]
LEFT_OUT = "min_seconds and max_seconds leave out 1,200 of the 1,300 test recordings."
SIZES = "the standard train/val/test split has"

# The facts, the departures of all splits, and those of single ones.
CASES = {
    "any corpus": (
        CorpusFacts({"train": ALL, "test": FEWER}),
        ["This is not a published benchmark."],
        {"test": [LEFT_OUT]},
    ),
    "fuel": (
        FuelFacts(),
        ["The features and splits are the file's own, and cannot be checked against the standard protocol."],
        {},
    ),
    "an4": (
        AN4Facts({"train": ALL, "val": ALL, "predict": ALL}, {"train": TRAIN, "val": TRAIN, "predict": TEST}),
        [],
        {},
    ),
    "an4 with other training text": (
        AN4Facts({"val": ALL, "test": ALL}, {"val": TRAIN._replace(text="other"), "test": TEST}),
        [],
        {"val": ["The train text is not AN4's own."]},
    ),
    "an4 with another, shortened test set": (
        AN4Facts({"test": FEWER}, {"test": TRAIN}),
        [],
        {"test": ["The test audio is not AN4's own.", "The test text is not AN4's own.", LEFT_OUT]},
    ),
    "timit": (TimitFacts(WHOLE, reference_phones={"train": 1, "val": 15_057, "test": 7215}), [], {}),
    "timit with other labels": (
        TimitFacts(WHOLE, reference_phones={"val": 15_057, "test": 7333}),
        [],
        {"test": ["The test split has 7,333 reference phones, not 7,215."]},
    ),
    "timit's complete test set": (
        TimitFacts((3696, 400, 1344), "complete", reference_phones={"val": 15_000, "test": 1}),
        [],
        {"val": ["The val split has 15,000 reference phones, not 15,057."]},
    ),
    "timit without one utterance": (
        TimitFacts(PARTIAL, reference_phones={"test": 1}),
        [f"This copy is partial: {SIZES} 3695/400/192 utterances, not 3696/400/192."],
        {},
    ),
    "timit with one more": (
        TimitFacts((3697, 400, 192)),
        [f"This copy is not the standard one: {SIZES} 3697/400/192 utterances, not 3696/400/192."],
        {},
    ),
    "timit, synthetic and split otherwise": (
        TimitFacts(WHOLE, chosen_splits=("val", "test"), include_sa=True, is_synthetic=True),
        [
            "The corpus is synthetic.",
            "The val speakers are not the standard ones.",
            "The test speakers are not the standard ones.",
            "The SA sentences are included.",
        ],
        {},
    ),
}


@pytest.mark.parametrize(("facts", "common", "by_split"), CASES.values(), ids=CASES)
def test_the_departures_follow_from_the_facts(facts, common, by_split):
    assert facts.departures() == common
    assert {split: sentences for split, sentences in facts.split_departures().items() if sentences} == by_split


def test_only_a_timit_that_departs_draws_a_warning():
    assert TimitFacts(WHOLE).warning() is None
    assert TimitFacts(WHOLE, include_sa=True).warning().endswith("published ones. The SA sentences are included.")
