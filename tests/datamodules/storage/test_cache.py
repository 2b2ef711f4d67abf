import errno
import multiprocessing
import os
import pickle
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from batchwell.datamodules import CacheEntry, MappedArray
from batchwell.saving.whole_files import write_whole

fork = multiprocessing.get_context("fork")


def entry(folder, **options):
    return CacheEntry(folder / "cache", "kind", **{"version": 1, **options})


def write(folder):
    np.save(folder / "values.npy", np.arange(1000))


def test_version_options_and_sources_each_name_another_entry(tmp_path):
    source = tmp_path / "source"
    source.write_text("a")
    first = entry(tmp_path, sources=[source])
    first.build(write)
    assert entry(tmp_path, sources=[source]).is_built()
    assert not entry(tmp_path, sources=[source], version=2).is_built()
    assert not entry(tmp_path, sources=[source], options={"bins": 80}).is_built()
    source.write_text("ab")
    with pytest.raises(FileNotFoundError, match="prepare_data"):
        entry(tmp_path, sources=[source]).open()


def test_processes_that_prepare_at_once_build_once(tmp_path):
    def slow_write(folder):
        (tmp_path / f"built-by-{os.getpid()}").touch()
        time.sleep(0.2)
        write(folder)

    def prepare():
        entry(tmp_path).build(slow_write)
        assert np.load(entry(tmp_path).open() / "values.npy").sum() == 499_500

    processes = [fork.Process(target=prepare) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert len(list(tmp_path.glob("built-by-*"))) == 1


def test_a_killed_build_leaves_no_entry_and_no_lock(tmp_path):
    def die(folder):
        (folder / "half").write_text("x")
        os.kill(os.getpid(), signal.SIGKILL)

    process = fork.Process(target=entry(tmp_path).build, args=[die])
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert not entry(tmp_path).is_built()
    entry(tmp_path).build(write)
    assert sorted(path.name for path in entry(tmp_path).open().iterdir()) == ["manifest.json", "values.npy"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_leaves_nothing_and_names_the_cache(tmp_path):
    def fill(folder):
        write(folder)
        Path("/dev/full").write_bytes(b"x")

    with pytest.raises(OSError, match="cache_dir") as caught:
        entry(tmp_path).build(fill)
    assert caught.value.errno == errno.ENOSPC
    assert not list(tmp_path.rglob("*.npy"))


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 200)])
def test_a_damaged_entry_is_built_again(tmp_path, damage):
    entry(tmp_path).build(write)
    damage(entry(tmp_path).open() / "values.npy")
    entry(tmp_path).build(write)
    assert len(np.load(entry(tmp_path).open() / "values.npy")) == 1000


def test_a_mapped_array_pickles_as_its_path(tmp_path):
    write(tmp_path)
    mapped = MappedArray(tmp_path / "values.npy")
    assert mapped.array[-1] == 999
    assert len(pickle.dumps(mapped)) < 1000
    assert pickle.loads(pickle.dumps(mapped)).array[-1] == 999


def test_a_failed_write_keeps_the_old_file(tmp_path):
    def write_half():
        with write_whole(tmp_path / "results") as path:
            path.write_text("half")
            raise KeyboardInterrupt

    (tmp_path / "results").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
