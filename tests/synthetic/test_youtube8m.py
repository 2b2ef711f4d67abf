import pytest
import torch

from batchwell.synthetic import write_youtube8m
from tests.support.shards import opened

SIZES = {"train_videos": 7, "val_videos": 3, "test_videos": 2, "videos_per_shard": 3}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_corpus_has_the_real_layout_and_is_marked(tmp_path):
    datamodule = opened(write_youtube8m(tmp_path / "a", **SIZES), None, val_files="validate*")
    assert sorted(files(tmp_path / "a"))[:4] == [
        "eigenvals.npy",
        "test0000.tfrecord",
        "train0000.tfrecord",
        "train0001.tfrecord",
    ]
    assert datamodule.split_sizes == {"train": 7, "val": 3, "test": 3, "predict": 2}
    assert len({example["id"] for dataset in datamodule.datasets.values() for example in dataset}) == 12
    assert datamodule.spec["protocol"]["departures"] == ["The data is synthetic."]


def test_a_seed_decides_the_videos_at_both_levels(tmp_path):
    frames, again = (write_youtube8m(tmp_path / name, **SIZES) for name in "ab")
    assert files(frames) == files(again) != files(write_youtube8m(tmp_path / "c", seed=1, **SIZES))
    means = write_youtube8m(tmp_path / "d", level="video", **SIZES)
    (frame_level,), (video_level,) = (opened(folder).train_dataloader() for folder in (frames, means))
    torch.testing.assert_close(frame_level["rgb"].sum(1) / frame_level["rgb_lengths"][:, None], video_level["rgb"])


def test_existing_shards_are_never_overwritten(tmp_path):
    (tmp_path / "train0000.tfrecord").write_bytes(b"precious")
    with pytest.raises(FileExistsError, match=r"already holds train0000\.tfrecord"):
        write_youtube8m(tmp_path)
    assert files(tmp_path) == {"train0000.tfrecord": b"precious"}
