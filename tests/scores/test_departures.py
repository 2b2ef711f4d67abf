"""The rules, as tables of facts and their sentences. Stored results hold the sentences, so they are pinned whole."""

import math
from dataclasses import replace

import pytest

from batchwell import transforms as T
from batchwell.scores.departures import datamodule_departures, find_departures, stage_departures, stored_departures
from batchwell.scores.facts.run import (
    DataModuleFacts,
    Facts,
    LoopFacts,
    ModelFacts,
    SplitFacts,
    StageFacts,
    TransformFacts,
)
from batchwell.transforms.effects import transform_facts

MNIST = {"dataset": "MNIST", "test_importance_samples": 5000, "split_digest": "ab"}
VAE = ModelFacts("VAE", scored_fields=["image"], scoring_members=["log_likelihood"])
FAULTLESS = Facts("test", {"test/nll": 85.0}, MNIST, VAE, [{"departures": [], "data": {"dataset": "MNIST"}}])

UNKNOWN, FLIP, PAD = TransformFacts("f()", None), TransformFacts("Flip()", ["image"]), TransformFacts("Pad()", [])
CANNOT_TELL = "batchwell cannot tell whether the transform f() alters what is scored."
MAY_ALTER = "The transform Flip() may alter what is scored."
CANNOT_VOUCH = "batchwell cannot vouch for how VAE computes test/nll."
ONE_SAMPLE = "test_importance_samples is 1, and the benchmark's is 5000."


def model(**changes):
    return {"model": replace(VAE, **changes)}


def data(*source, **facts):
    return {"data": SplitFacts(*source, **facts)}


def settings(**changes):
    return {"settings": MNIST | changes}


def benchmark(dataset, metric, split="test", **rules):
    named = {"dataset": dataset, **rules}
    scores = {f"{split}/{metric}": 0.5}
    return {"split": split, "scores": scores, "settings": named, "stages": [{"departures": [], "data": named}]}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        settings(objective="elbo", k=1, val_size=0, val_importance_samples=50),
        settings(decoder={"tuned_on": {"splits": ["cd"]}}),
        settings(decoder={"tuned_on": None}),
        data(transforms=[PAD, TransformFacts("Deltas()", ["features"])]),
        data(transforms=[UNKNOWN]) | model(scored_fields=[]),
        model(overrides=["configure_optimizers", "training_step"]),
        {"scores": {"test/nll": 85.0, "test/nll_stderr": math.nan}},
        benchmark("MNIST", "nll", "val", val_importance_samples=5000, val_size=400),
        benchmark("AN4", "wer", "val", split_digest="ab", decoder={"tuned_on": {"splits": ["ab"]}}),
        benchmark("TIMIT", "per", scoring="kaldi", scored_phones=39, test_set="core"),
        benchmark("YouTube-8M", "gap", top_k=20, release=2018),
    ],
)
def test_what_is_the_benchmark(changes):
    assert find_departures(replace(FAULTLESS, **changes)) == []


@pytest.mark.parametrize(
    ("changes", "departure"),
    [
        (data(stated=["The corpus is synthetic."]), "The corpus is synthetic."),
        (data("other data") | {"settings": {}}, "The data does not come from a batchwell datamodule."),
        (data("missing split") | {"scores": {}}, "There is no test split."),
        (data("other loader"), "The batches do not come from the datamodule's test split."),
        (data(transforms=[UNKNOWN]), CANNOT_TELL),
        (data(transforms=[FLIP]), MAY_ALTER),
        (data(transforms=[FLIP], stated=[MAY_ALTER]), MAY_ALTER),
        (
            data(size=10_000, num_trained_on=1200),
            "The model was trained on at least 1,200 of the 10,000 examples that are scored.",
        ),
        (model(stated=["It is distilled."]), "It is distilled."),
        (model(pretrained=[("tiny", "noise")]), "In training: tiny was pretrained on outside data (noise)."),
        (model(pretrained=[("tiny", None)]), "In training: tiny was pretrained on outside data (not stated)."),
        (model(scoring_members=[]), CANNOT_VOUCH),
        (model(overrides=["log_likelihood"]), CANNOT_VOUCH),
        (model(overrides=["test_step"]) | settings(test_importance_samples=1), CANNOT_VOUCH),
        ({"loop": LoopFacts(batch_limit=0.5)}, "limit_test_batches=0.5 leaves examples out."),
        (
            {"loop": LoopFacts(foreign_hooks=["Mine.on_test_batch_start"])},
            "batchwell cannot tell whether Mine.on_test_batch_start alters what is scored.",
        ),
        (settings(decoder={"tuned_on": {"splits": ["ab"]}}), "The decoder was tuned on the examples that are scored."),
        (settings(test_importance_samples=1), ONE_SAMPLE),
        (
            benchmark("MNIST", "nll", "val", val_importance_samples=50, val_size=400),
            "val_importance_samples is 50, and the benchmark's is 5000.",
        ),
        (
            benchmark("TIMIT", "per", "val", scoring="speechbrain", scored_phones=39),
            "scoring is speechbrain, and the benchmark's is kaldi.",
        ),
        (benchmark("YouTube-8M", "gap"), "top_k is unknown, and the benchmark's is 20."),
        (benchmark("Mine", "nll"), "This is not a published benchmark."),
        (benchmark("Mine", "nll") | data(stated=["It is mine."]), "It is mine."),
        ({"scores": {"test/loss": 1.0}}, "The benchmark's score, test/nll, was not taken."),
        ({"scores": {"test/nll": math.nan}}, "test/nll is nan."),
        ({"scores": {"test/nll": 85.0, "test/loss": math.inf}}, "test/loss is inf."),
        ({"stages": []}, "In training: No step is on record."),
        ({"stages": [{"departures": ["It was cut."]}, {"departures": []}]}, "In training: It was cut."),
        ({"stages": [{"departures": ["It is mine."]}]} | data(stated=["It is mine."]), "It is mine."),
        ({"stages": [{"departures": [], "data": {"dataset": "Omniglot"}}]}, "In training: The data was Omniglot."),
        (
            {"stages": [{"departures": [], "data": {"dataset": "MNIST", "release": 2017}}]},
            "In training: The data was MNIST 2017.",
        ),
    ],
)
def test_each_condition_is_needed(changes, departure):
    assert find_departures(replace(FAULTLESS, **changes)) == [departure]


def test_what_was_scored_comes_before_how_it_was_trained():
    changes = data(transforms=[UNKNOWN]) | settings(test_importance_samples=1) | {"stages": []}
    expected = [CANNOT_TELL, ONE_SAMPLE, "In training: No step is on record."]
    assert find_departures(replace(FAULTLESS, **changes)) == expected


@pytest.mark.parametrize(
    ("stage", "departures"),
    [
        (StageFacts(split_size=9, num_examples=9, epoch_size=3, num_batches=3), []),
        (StageFacts(split_size=2600, num_examples=1000), ["train_subset keeps 1,000 of the 2,600 examples."]),
        (StageFacts(epoch_size=6, num_batches=2), ["limit_train_batches keeps 2 of an epoch's 6 batches."]),
        (StageFacts("other loader"), ["The data is not known."]),
        (StageFacts("bare weights"), ["The weights were loaded without a record of their training."]),
        (
            StageFacts("old checkpoint", ["It is mine."]),
            ["It is mine.", "The checkpoint does not record all that it was trained on."],
        ),
    ],
)
def test_a_stage_of_training(stage, departures):
    assert stage_departures(stage) == departures


OWN_HOOKS = "batchwell cannot vouch for the data of Mine, which has its own describe, setup."


@pytest.mark.parametrize(
    ("changes", "of_train", "of_test"),
    [
        ({"overrides": ["plot", "teardown"], "transforms": [PAD]}, [], []),
        ({"overrides": ["setup", "plot", "describe"]}, [OWN_HOOKS], [OWN_HOOKS]),
        ({"overrides": ["describe"], "stated": ["It is mine."]}, ["It is mine."], ["It is mine."]),
        ({"splits": {"train": ["It is small."], "test": []}}, ["It is small."], []),
        ({"altered_splits": ["test"]}, [], ["The test dataset was changed after setup."]),
        ({"transforms": [UNKNOWN, FLIP]}, [], [CANNOT_TELL, MAY_ALTER]),
    ],
)
def test_a_datamodule(changes, of_train, of_test):
    facts = DataModuleFacts("Mine", {"train": [], "test": []}, scored_fields=["image"])
    assert datamodule_departures(replace(facts, **changes)) == (
        of_train or of_test,
        {"train": of_train, "test": of_test},
    )


def test_a_transform_counts_before_a_scored_split_is_open():
    facts = DataModuleFacts("Mine", {"train": []}, transforms=[FLIP], scored_fields=["image"])
    assert datamodule_departures(facts) == ([MAY_ALTER], {"train": []})


@pytest.mark.parametrize(
    ("protocol", "departures"),
    [
        ({"versions": {}, "benchmark": True}, []),
        ({"versions": {}, "benchmark": True, "departures": ["It is mine."]}, ["It is mine."]),
        ({"versions": {}, "benchmark": "yes"}, ["Its protocol does not say that it is the benchmark's."]),
        (
            {"dataset": "MNIST", "test_importance_samples": 1, "benchmark": True},
            [ONE_SAMPLE, "Version 0.1.0 wrote these scores, and did not check every condition of the benchmark."],
        ),
    ],
)
def test_a_stored_protocol(protocol, departures):
    assert stored_departures(protocol, "test") == departures


@pytest.mark.parametrize(
    ("step", "alters"),
    [
        (T.Subsample(2), False),
        (T.Deltas(), False),
        (T.SpecAugment(), False),
        (T.WindowFeatures(3), False),
        (T.ConvReshape(), False),
        (T.Pad(), False),
        (T.MultiHot(48, "phonemes"), False),
        (T.SortByLength("features"), False),
        (T.Subsample(2, field="phonemes"), True),
        (T.AddBoundaries(48), True),
        (T.Compose([T.Deltas(), T.StripBoundaries(48)]), True),
        (dict.copy, True),
    ],
)
def test_only_steps_that_reach_the_references_are_departures(step, alters):
    changes = data(transforms=transform_facts([step])) | model(scored_fields=["phonemes"])
    assert len(find_departures(replace(FAULTLESS, **changes))) == alters
