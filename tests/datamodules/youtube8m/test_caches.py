"""The indexes and catalogs in the cache: who may read them, and what they cost."""

import gzip
import os
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest

from batchwell.datamodules import write_shards
from tests.support.shards import made_up_videos, opened, write_shard


@pytest.fixture
def open_folder(monkeypatch):
    """A working folder that everyone can reach, unlike pytest's."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        Path(name).chmod(0o755)
        monkeypatch.chdir(name)
        yield
    os.umask(umask)


def write_packed(path, videos):
    """A compressed shard, which gets a cache entry of its own however small it is."""
    write_shard(path, videos)
    path.write_bytes(gzip.compress(path.read_bytes()))


def modes_after_opening(data_dir):
    opened(data_dir, cache_dir="cache", sampling="balanced")
    entries = [manifest.parent for manifest in Path("cache").rglob("manifest.json")]
    assert {entry.parent.name for entry in entries} == {"youtube8m-shards", "youtube8m-splits", "youtube8m-catalogs"}
    return {stat.S_IMODE(entry.stat().st_mode) for entry in entries}


@pytest.mark.parametrize(("closed", "mode"), [("data", 0o700), ("data/train0.tfrecord.gz", 0o600)])
def test_the_cache_is_shared_until_the_shards_are_closed(open_folder, closed, mode):
    write_packed(Path("data/train0.tfrecord.gz"), made_up_videos(3))
    assert modes_after_opening("data") == {0o755}
    Path(closed).chmod(mode)
    assert modes_after_opening("data") == {0o700}


def test_only_the_entries_of_a_closed_folder_are_closed(open_folder):
    for name in ("a/train0", "b/train1", "a/train2"):
        write_packed(Path(f"data/{name}.tfrecord.gz"), made_up_videos(1, prefix=name))
    opened("data", cache_dir="cache", train_files="*/train*")
    Path("data/a").chmod(0o700)
    opened("data", cache_dir="cache", train_files="*/train*")
    entries = [manifest.parent for manifest in Path("cache/youtube8m-shards").rglob("manifest.json")]
    assert sorted(stat.S_IMODE(entry.stat().st_mode) for entry in entries) == [0o700, 0o700, 0o755]


def test_the_cache_of_shards_behind_a_url_is_private(open_folder):
    write_packed(Path("data/train0.tfrecord.gz"), made_up_videos(3))
    assert modes_after_opening(f"file://{Path('data').absolute()}") == {0o700}


def test_the_index_takes_twelve_bytes_per_video():
    write_shards("data", ({"id": n, "labels": [0], "x": np.ones(1)} for n in range(1000)))
    opened("data", cache_dir="cache", features=["x"], num_classes=1)
    assert sum(np.load(path).nbytes for path in Path("cache/youtube8m-splits").rglob("*.npy")) == 12 * 1000


def test_a_split_may_have_more_cached_shards_than_a_process_may_open_files():
    resource = pytest.importorskip("resource")
    limits, limit = resource.getrlimit(resource.RLIMIT_NOFILE), max(map(int, os.listdir("/dev/fd"))) + 40  # noqa: PTH208
    for number in range(limit):
        write_packed(Path(f"data/train{number}.tfrecord.gz"), made_up_videos(1, prefix=str(number)))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        assert len(opened("data").train_dataset) == limit
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_cached_shard_with_no_sound_record_is_left_out():
    write_packed(Path("data/train0.tfrecord.gz"), [b"\xff"])
    write_packed(Path("data/train1.tfrecord.gz"), made_up_videos(2))
    with pytest.warns(UserWarning, match="Left 1 damaged"):
        assert [each["id"] for each in opened("data", skip_corrupt=True).train_dataset] == ["v0", "v1"]
