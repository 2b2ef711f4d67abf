import gzip
import logging
import pickle
from itertools import pairwise

import pytest
import torch
from torch.utils.data import DataLoader

from batchwell import Ragged
from batchwell.datamodules import YouTube8MDataModule
from batchwell.synthetic import write_youtube8m
from batchwell.transforms import Collate, Dequantize, MultiHot, Slot
from tests.support.shards import (
    GOLDEN,
    contents,
    expected_contents,
    made_up_videos,
    opened,
    paddle_entry,
    served_ids,
    write_shard,
)


@pytest.fixture
def corpus(tmp_path):
    """Three uneven training shards of 23 videos in all, 5 to validate and 3 to predict."""
    sizes = {"train0": 11, "train1": 3, "train2": 9, "validate0": 5, "test0": 3}
    for seed, (name, count) in enumerate(sizes.items()):
        write_shard(tmp_path / "data" / f"{name}.tfrecord", made_up_videos(count, prefix=f"{name}-", seed=seed))
    return tmp_path / "data"


def test_the_batch_is_as_documented(corpus):
    batch = next(iter(opened(corpus, "validate", val_files="validate*").val_dataloader()))
    assert batch["id"] == [f"validate0-{number}" for number in range(5)]
    assert batch["index"].tolist() == list(range(5))
    assert (batch["labels"].shape, batch["labels"].dtype) == ((5, 3862), torch.float32)
    assert batch["labels"][3].nonzero().flatten().tolist() == [3, 7]
    for name, width in {"rgb": 1024, "audio": 128}.items():
        assert (batch[name].shape, batch[name].dtype) == ((5, 4, width), torch.float32)
        assert batch[f"{name}_lengths"].tolist() == batch[f"{name}_mask"].sum(1).tolist() == [1, 2, 3, 4, 1]
        assert torch.equal(batch[name].ne(0).all(2), batch[f"{name}_mask"])  # no byte dequantizes to 0
        assert batch[name][~batch[f"{name}_mask"]].eq(0).all()


def test_training_mixes_the_shards_anew_each_epoch_and_drops_nothing(corpus):
    datamodule = opened(corpus, batch_size=10)
    loader = datamodule.train_dataloader()
    first, second = served_ids(loader), served_ids(loader)
    assert sorted(first) == sorted(second) == sorted(example["id"] for example in datamodule.train_dataset)
    assert len(set(first)) == 23
    assert first != second
    assert sum(one[:6] != other[:6] for one, other in pairwise(first)) > 5


def test_predict_has_ids_and_no_labels_and_needs_no_other_split(corpus):
    for path in [*corpus.glob("train*"), *corpus.glob("validate*")]:
        path.unlink()
    datamodule = YouTube8MDataModule(corpus, num_classes=2)
    datamodule.prepare_data()
    datamodule.setup("predict")
    (batch,) = datamodule.predict_dataloader()
    assert batch["id"] == ["test0-0", "test0-1", "test0-2"]
    assert "labels" not in batch


def test_testing_uses_the_validation_files_unless_told_otherwise(corpus):
    assert len(opened(corpus, "test", val_files="validate*").test_dataset) == 5
    assert len(opened(corpus, "test", val_files="validate*", test_files="train1*").test_dataset) == 3


def test_segments_are_fresh_in_training_and_fixed_in_evaluation(corpus):
    def frames(loader):
        return {name: rgb.tolist() for batch in loader for name, rgb in zip(batch["id"], batch["rgb"], strict=True)}

    one, other = (opened(corpus, val_files="train*", num_segments=2, seed=n, batch_size=n) for n in (4, 9))
    assert frames(one.train_dataloader()) != frames(one.train_dataloader())
    assert frames(one.val_dataloader()) == frames(other.val_dataloader())


def test_a_stock_dataloader_gives_the_same_values(corpus):
    datamodule = opened(corpus, "validate", val_files="validate*")
    slots = {"rgb": Slot("dense", 1024, levels=1), "labels": Slot("index", 3862, levels=1)}
    collate = Collate(slots, transforms=[as_bytes, Dequantize("rgb", pad=True), MultiHot()])
    (stock,), (own,) = DataLoader(datamodule.val_dataset, 5, collate_fn=collate), datamodule.val_dataloader()
    for name in ("rgb", "rgb_mask", "labels"):
        assert torch.equal(stock[name], own[name])


def as_bytes(batch):
    return batch | {"rgb": batch["rgb"].map(torch.Tensor.byte)}


def test_host_transforms_see_bytes_and_device_transforms_floats(corpus):
    seen = []

    def note(batch):
        seen.append(batch["rgb"])
        return batch

    next(iter(opened(corpus, transforms=[note], device_transforms=[note]).train_dataloader()))
    assert isinstance(seen[0], Ragged)
    assert (seen[0].values.dtype, seen[1].dtype) == (torch.uint8, torch.float32)


def test_batches_that_are_held_are_never_overwritten(tmp_path):
    write_youtube8m(tmp_path, train_videos=48, val_videos=0, test_videos=0, min_frames=100, max_frames=200)
    loader = opened(tmp_path, "validate", val_files="train*", batch_size=8).val_dataloader()
    held = [batch["rgb"][1:] for batch in loader]
    for view, batch in zip(held, loader, strict=True):
        assert view.data_ptr() != batch["rgb"][1:].data_ptr()
        assert torch.equal(view, batch["rgb"][1:])
        batch["rgb"].fill_(9)  # nor does a user's change show in the next batch


def test_long_videos_are_cut_and_the_protocol_says_so(corpus):
    datamodule = opened(corpus, frame_limit=2)
    assert contents(datamodule.train_dataset)[:11] == expected_contents(
        video._replace(rgb=video.rgb[:2], audio=video.audio[:2]) for video in made_up_videos(11, prefix="train0-")
    )
    assert "Videos are cut at 2 frames, not at 300." in datamodule.spec["protocol"]["departures"]


@pytest.mark.parametrize(
    ("name", "level", "release", "departure"),
    [
        ("frame.tfrecord", "frame", 2018, "7 videos, the benchmark 3,888,919"),
        ("video.tfrecord", "video", 2018, "7 videos, the benchmark 3,888,919"),
        ("frame_2017_keys.tfrecord", "frame", 2017, "7 videos, the benchmark 4,906,660"),
        ("segment.tfrecord", "frame", 2019, "2019 segment files"),
    ],
)
def test_the_level_and_release_come_from_the_contents(name, level, release, departure):
    protocol = opened(GOLDEN, train_files=name, num_classes=4716 if release == 2017 else 3862).spec["protocol"]
    assert (protocol["level"], protocol["release"], protocol["benchmark"]) == (level, release, False)
    (only,) = protocol["departures"]
    assert departure in only


def test_plain_shards_are_not_copied_and_a_changed_one_is_indexed_again(tmp_path):
    data, cache = tmp_path / "data", tmp_path / "own cache"
    for name in ("train0", "train1"):  # over a megabyte, so that each has an index of its own
        write_shard(data / f"{name}.tfrecord", made_up_videos(400, prefix=f"{name}-"))
    before = opened(data, cache_dir=cache).train_dataset
    assert not list(cache.rglob("*.tfrecord"))
    indexes = {path: path.stat().st_mtime_ns for path in cache.glob("youtube8m-shards/*/manifest.json")}

    write_shard(data / "train1.tfrecord", made_up_videos(400, prefix="train9-"))  # the same size
    after = opened(data, cache_dir=cache).train_dataset
    assert after[400]["id"] == "train9-0"
    assert after.fingerprint != before.fingerprint
    assert len(list(cache.glob("youtube8m-shards/*/manifest.json"))) == len(indexes) + 1 == 3
    assert all(path.stat().st_mtime_ns == written for path, written in indexes.items())


def test_the_fingerprint_does_not_depend_on_where_the_files_lie(corpus):
    fingerprint = opened(corpus).train_dataset.fingerprint
    assert opened(corpus.rename(corpus.with_name("moved"))).train_dataset.fingerprint == fingerprint


def test_a_users_view_has_a_fingerprint_of_its_own_and_can_be_balanced(corpus):
    datamodule = opened(corpus, sampling="balanced", shuffle_window=2)
    whole = datamodule.train_dataset
    assert whole.select(range(23)).fingerprint == whole.fingerprint != whole.select(range(22, -1, -1)).fingerprint
    datamodule.datasets["train"] = whole.select([12, 0, 2])  # each has a class of its own, and one of all
    assert sorted(served_ids(datamodule.train_dataloader())) == ["train0-0", "train0-2", "train1-1"]


def test_pickles_and_gzip_are_converted_once_with_a_word_on_the_room(tmp_path, caplog):
    videos, data = made_up_videos(6), tmp_path / "data"
    write_shard(tmp_path / "plain", videos[:2])
    data.mkdir()
    (data / "train0.tfrecord.gz").write_bytes(gzip.compress((tmp_path / "plain").read_bytes()))
    (data / "train1.pkl").write_bytes(pickle.dumps([paddle_entry(video) for video in videos[2:5]]))
    (data / "train2.pkl.gz").write_bytes(gzip.compress(pickle.dumps(paddle_entry(videos[5]))))
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            assert contents(opened(data, cache_dir=tmp_path / "c").train_dataset) == expected_contents(videos)
    (message,) = caplog.messages
    assert "Converting 3 " in message
    assert "kB under" in message

    next((tmp_path / "c").rglob("*.tfrecord")).unlink()  # as a cleaner of scratch disks would
    assert contents(opened(data, cache_dir=tmp_path / "c").train_dataset) == expected_contents(videos)


@pytest.mark.parametrize("options", [{}, {"pad": False, "dequantize": False}, {"level": "video"}], ids=str)
def test_the_picture_names_each_videos_classes(tmp_path, options):
    options = dict(options)
    write_youtube8m(tmp_path, level=options.pop("level", "frame"), train_videos=3, val_videos=0, test_videos=0)
    datamodule = opened(tmp_path, **options)
    batch = next(iter(datamodule.train_dataloader()))
    figure = datamodule.plot(batch)
    figure.savefig(tmp_path / "batch.png")
    axes = figure.axes[0]
    names = [datamodule.class_names[number] for number in batch["labels"][0].nonzero()]
    assert (axes.get_title("left") or axes.get_yticklabels()[0].get_text()) == f"{batch['id'][0]}: {', '.join(names)}"
    assert 0.1 < abs(axes.images[0].get_array()).max() < 2.01


@pytest.mark.real_data
def test_the_real_video_reads_the_same_from_both_files(real_data):
    folder = real_data / "youtube8m" / "frame-level"
    pickled, recorded = (opened(folder, train_files=pattern).train_dataset for pattern in ("*.pkl", "*.tfrecord"))
    assert contents(pickled) == contents(recorded)
    assert (pickled[0]["id"], pickled[0]["labels"].tolist(), pickled[0]["rgb"].shape) == ("SjJ3", [11], (170, 1024))


@pytest.mark.real_data
def test_real_video_level_shards(real_data):
    datamodule = opened(real_data / "youtube8m", train_files="video-level", batch_size=5000)
    (batch,) = datamodule.train_dataloader()
    assert len(set(batch["id"])) == 3567 + 1164
    assert float(batch["labels"].sum(1).mean()) == pytest.approx(3.0, abs=0.1)
    assert -1.9921875 <= batch["rgb"].min() < batch["rgb"].max() <= 2.0078125
    assert datamodule.class_names[:2] == ["Game", "Video game"]
    assert sum(name.startswith("class ") for name in datamodule.class_names) == 56
