"""The rules of the video benchmarks, as tables of facts and the sentences that they lead to."""

import pytest

from batchwell.scores.facts.video import AudioSetFacts, SegmentFacts, ShardFacts, YouTube8MFacts, classes_of_release

PUBLISHED = {"level": "frame", "release": 2018, "features": ["rgb", "audio"], "num_classes": 3862}
OWN = {"has_own_features": True, "features": ["pose"]}
NOT_THE_FEATURES = "The features ['pose'] are not the benchmark's."


def facts(rules, **changes):
    return rules(**PUBLISHED | changes)


@pytest.mark.parametrize(
    ("rules", "changes", "expected"),
    [
        (YouTube8MFacts, {}, []),
        (YouTube8MFacts, {"release": 2017, "num_classes": 4716}, []),
        (YouTube8MFacts, {"release": 2017}, ["num_classes is 3,862, and the release has 4,716."]),
        (
            YouTube8MFacts,
            {"release": 2019},
            ["These are the 2019 segment files, read as whole videos without their ratings."],
        ),
        (YouTube8MFacts, {"is_synthetic": True, "num_classes": 16}, ["The data is synthetic."]),
        (YouTube8MFacts, {"frame_limit": 300, "cuts_videos": True}, []),
        (YouTube8MFacts, {"frame_limit": 400}, ["Videos are cut at 400 frames, not at 300."]),
        (YouTube8MFacts, {"frame_limit": 2, "level": "video"}, []),
        (YouTube8MFacts, {"num_chosen_classes": 1000}, ["classes keeps 1,000 of the 3,862 classes."]),
        (YouTube8MFacts, OWN | {"is_synthetic": True, "frame_limit": 9}, [NOT_THE_FEATURES]),
        (
            YouTube8MFacts,
            OWN | {"frame_limit": 300, "cuts_videos": True},
            [NOT_THE_FEATURES, "Videos are cut at 300 frames."],
        ),
        (
            SegmentFacts,
            {"release": 2019},
            ["The published scores are on test segments whose ratings were never released."],
        ),
        (AudioSetFacts, {"release": 2017, "num_classes": 527, "frame_limit": 10}, []),
        (AudioSetFacts, {"frame_limit": 8, "cuts_videos": True}, ["Videos are cut at 8 frames."]),
    ],
)
def test_departures_of_all_splits(rules, changes, expected):
    assert facts(rules, **changes).departures() == expected


@pytest.mark.parametrize(
    ("rules", "changes", "split", "num_videos", "expected"),
    [
        (YouTube8MFacts, {}, "train", 3_888_919, None),
        (YouTube8MFacts, {}, "test", 1_112_356, None),
        (YouTube8MFacts, {}, "predict", 7, None),
        (YouTube8MFacts, {}, "val", 1000, "1,000 videos, the benchmark 1,112,356"),
        (YouTube8MFacts, {"release": 2017}, "train", 7, "7 videos, the benchmark 4,906,660"),
        (YouTube8MFacts, {"release": 2017}, "val", 1_401_828, None),
        (YouTube8MFacts, {"release": 2019}, "val", 7, None),
        (YouTube8MFacts, {"is_synthetic": True}, "train", 7, None),
        (YouTube8MFacts, OWN, "train", 7, None),
        (SegmentFacts, {}, "train", 7, None),
        (AudioSetFacts, {}, "train", 22_160, None),
        (AudioSetFacts, {}, "train", 7, "7 clips, the benchmark 22,160 or 2,041,789 or 2,063,949"),
        (AudioSetFacts, {}, "val", 20_371, None),
        (AudioSetFacts, {}, "test", 24, "24 clips, the benchmark 20,371"),
        (AudioSetFacts, {}, "predict", 24, None),
    ],
)
def test_a_split_has_its_published_size(rules, changes, split, num_videos, expected):
    found = facts(rules, **changes, splits={split: ShardFacts(num_videos)}).split_departures()
    assert found == {split: [f"The {split} split has {expected}."] if expected else []}


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({"is_held_out": True}, "The val split is held out of the training files, and is no published one."),
        ({"lost_files_to_case": True}, "No two files of the val split have names that differ only by case"),
        ({"num_damaged_parts": 3}, "3 damaged part(s) of the val split were left out."),
        ({"num_repeated_shards": 2}, "2 shard(s) of the val split start with the same video as another."),
        ({"unlabelled_shard": "a.pkl"}, "Some shards of the val split have no labels, such as a.pkl."),
        ({"num_outside_ratings": 1200}, "1,200 rating(s) of the val split start outside their video"),
    ],
)
def test_each_fault_of_a_split_is_one_departure(fault, expected):
    (found,) = facts(YouTube8MFacts, splits={"val": ShardFacts(1_112_356, **fault)}).split_departures()["val"]
    assert found.startswith(expected)


@pytest.mark.parametrize(
    ("rules", "num_classes", "has_published_layout", "is_synthetic", "are_own", "frame_limit"),
    [
        (YouTube8MFacts, 3862, True, False, False, 300),
        (YouTube8MFacts, 3862, False, False, True, None),
        (YouTube8MFacts, 3861, True, False, True, None),
        (YouTube8MFacts, 16, True, True, False, 300),
        (SegmentFacts, 16, True, False, False, 300),
        (SegmentFacts, 16, False, False, True, None),
        (AudioSetFacts, 527, True, False, False, None),
    ],
)
def test_only_youtube8ms_features_are_cut(rules, num_classes, has_published_layout, is_synthetic, are_own, frame_limit):
    found = rules.are_own_features(num_classes, has_published_layout=has_published_layout, is_synthetic=is_synthetic)
    assert (found, rules.default_frame_limit(has_own_features=found)) == (are_own, frame_limit)


def test_each_release_has_its_classes():
    assert [classes_of_release(year) for year in (2017, 2018, 2019)] == [4716, 3862, 3862]


@pytest.mark.parametrize(
    ("rules", "changes", "dataset", "keys"),
    [
        (YouTube8MFacts, {}, "YouTube-8M", ["level", "release", "synthetic", "num_segments"]),
        (YouTube8MFacts, OWN, "own features", ["level", "synthetic", "num_segments"]),
        (SegmentFacts, {}, "YouTube-8M Segments", ["level", "release", "synthetic", "num_segments"]),
        (AudioSetFacts, {}, "AudioSet", ["synthetic"]),
    ],
)
def test_a_protocol_holds_what_its_benchmark_depends_on(rules, changes, dataset, keys):
    protocol = facts(rules, **changes).described(num_segments=None)["protocol"]
    assert (protocol["dataset"], list(protocol)) == (dataset, ["dataset", *keys, "departures"])
