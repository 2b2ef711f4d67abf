"""YouTube-8M: shuffled, checked epochs beside tf.data, the tfrecord package and Paddle's way with pickles.

The shards are synthetic and of the real record sizes. They are in the page cache unless a table says cold.
"""

import os
import pickle
import resource
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from crc32c import crc32c

from batchwell import kernels
from batchwell.batch.rows import zeros
from batchwell.datamodules import YouTube8MDataModule
from batchwell.datamodules.youtube8m.columns import Records
from batchwell.synthetic.youtube8m import write_youtube8m
from benchmarks.harness import TENSORFLOW_PYTHON, Side, Work, compare
from benchmarks.video_work import NUM_CLASSES, WIDTHS, Form, epoch_of

FRAME_LEVEL_VIDEOS = 3072
VIDEO_LEVEL_VIDEOS = 65536
REAL_SHARDS, VIDEOS_PER_SMALL_SHARD = 3844, 32


def _datamodule(folder: Path, batch_size: int, form: Form, **options: Any) -> YouTube8MDataModule:
    options |= {"batch_size": batch_size, "dequantize": form != "bytes", "cache_dir": folder / "cache"}
    datamodule = YouTube8MDataModule(folder, val_files=None, **options)
    datamodule.prepare_data()
    datamodule.setup("fit")
    return datamodule


def ours(
    folder: Path, batch_size: int, form: Form, *, compiled: bool = True, open_files: int = 0, **options: Any
) -> Work:
    """The public datamodule, with its defaults unless told otherwise."""
    kernels.enabled &= compiled
    if open_files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))
    datamodule = _datamodule(folder, batch_size, form, **options)
    return epoch_of(datamodule.train_dataloader().__iter__)


def floor(folder: Path, batch_size: int, form: Form) -> Work:
    """Reads and checksums the files in order, and fills batches of the final size with zeros, on every core."""
    batches = _datamodule(folder, batch_size, form).train_dataloader()
    sizes = [sum(batch[name].nbytes for name in ("rgb", "audio", "labels")) for batch in batches]
    paths, cores = sorted(folder.glob("train*")), len(os.sched_getaffinity(0))

    def read_and_fill(core: int) -> None:
        block = memoryview(bytearray(1 << 18))
        for path in paths[core::cores]:
            with path.open("rb", buffering=0) as file:
                while size := file.readinto(block):
                    crc32c(block[:size])
        for size in sizes[core::cores]:
            zeros((1, size), np.uint8)

    def on_every_core() -> None:
        with ThreadPoolExecutor(cores) as pool:
            list(pool.map(read_and_fill, range(cores)))

    return Work(on_every_core)


def shuffled_floor(folder: Path, batch_size: int, form: Form) -> Work:
    """What a shuffle of the whole split adds to that: one read for each video. The kernel does it, keeping nothing."""
    index = _datamodule(folder, batch_size, form).indexes["train"]
    cores, row_bytes = len(os.sched_getaffinity(0)), 4 * (NUM_CLASSES + sum(WIDTHS.values()))
    shares = [index.locate(part) for part in np.array_split(np.random.default_rng(0).permutation(len(index)), cores)]

    def read_and_fill(records: Records) -> None:
        if not (records.read_into and records.read_into(())):
            raise ImportError("This floor needs the compiled kernels.")
        for _ in range(0, len(records.sizes), batch_size):
            zeros((batch_size, row_bytes), np.uint8)

    def on_every_core() -> None:
        with ThreadPoolExecutor(cores) as pool:
            list(pool.map(read_and_fill, shares))

    return Work(on_every_core)


def _evict(folder: Path) -> None:
    for path in folder.glob("train*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _write_pickles(folder: Path) -> None:
    """The same videos as Paddle's converter would store them, but in the protocol that loads fastest."""
    dataset = _datamodule(folder, 1, "bytes").train_dataset
    (folder / "pickles").mkdir()
    for shard, numbers in enumerate(np.array_split(range(len(dataset)), len(list(folder.glob("train*"))))):
        entries = [
            {
                "video": video["id"].encode(),
                "feature": video["rgb"].numpy(),
                "audio": video["audio"].numpy(),
                "label": video["labels"].tolist(),
                "nframes": len(video["rgb"]),
            }
            for video in map(dataset.__getitem__, numbers)
        ]
        (folder / "pickles" / f"{shard}.pkl").write_bytes(pickle.dumps(entries, pickle.HIGHEST_PROTOCOL))


_FLOOR = Side("reading in order, checksums and filling the batches", "benchmarks.video:floor")
_SHUFFLED_FLOOR = Side("the same with one read per video, at random", "benchmarks.video:shuffled_floor")


def _ours(name: str, **options: Any) -> Side:
    return Side(f"batchwell, {name}", "benchmarks.video:ours", options=options)


def _tf_data(*ways: str) -> list[Side]:
    setup = "benchmarks.video_tensorflow:tf_data"
    return [Side(f"tf.data, parsing by {way}", setup, TENSORFLOW_PYTHON, {"parse_by": way}) for way in ways]


def _in_and_out_of_process(name: str, function: str) -> list[Side]:
    return [
        Side(f"{name}, {workers} workers", f"benchmarks.video_peers:{function}", options={"workers": workers})
        for workers in (0, min(len(os.sched_getaffinity(0)), 8))
    ]


def _compare(
    title: str, peers: list[Side], videos: int, folder: Path, form: Form, batch_size: int = 128, *, cold: bool = False
) -> str:
    os.sync()  # pages that wait to be written can be neither evicted nor left to disturb the timing
    return compare(
        f"{title}, batch {batch_size}{', cold' * cold}",
        Side("batchwell", "benchmarks.video:ours"),
        peers,
        amount=videos,
        unit="videos/s",
        floors=[_FLOOR, *[_SHUFFLED_FLOOR] * (form == "means" and not cold)],
        arguments={"folder": folder, "batch_size": batch_size, "form": form},
        tolerance=1e-5,
        before_each_pass=partial(_evict, folder) if cold else None,
    )


_PLAIN = _ours("without its compiled kernels", compiled=False)


def frame_level(folder: Path) -> Iterator[str]:
    """The tables for padded floats and padded bytes, on videos of 150 to 300 frames."""
    videos = FRAME_LEVEL_VIDEOS
    write_youtube8m(folder, train_videos=videos, val_videos=0, test_videos=0, min_frames=150, max_frames=300)
    _write_pickles(folder)
    peers = [
        _PLAIN,
        *_tf_data("record", "batch"),
        *_in_and_out_of_process("tfrecord (no checksums)", "tfrecord_package"),
    ]
    numpy = _in_and_out_of_process("NumPy on pickles", "numpy_on_pickles")
    yield _compare("Frames as padded floats", [*peers, *numpy], videos, folder, "floats")
    yield _compare("Frames as padded bytes", peers, videos, folder, "bytes")
    yield _compare("Frames as padded bytes", _tf_data("batch"), videos, folder, "bytes", cold=True)


def _write_means(folder: Path, videos: int, videos_per_shard: int) -> None:
    sizes = {"train_videos": videos, "val_videos": 0, "test_videos": 0, "videos_per_shard": videos_per_shard}
    write_youtube8m(folder, level="video", min_frames=3, max_frames=3, **sizes)


def video_level(folder: Path) -> Iterator[str]:
    """The tables for mean features in 64 shards of the real size."""
    videos, title = VIDEO_LEVEL_VIDEOS, "Video level, 64 shards"
    _write_means(folder, videos, 1024)
    yield _compare(title, _tf_data("batch"), videos, folder, "means")
    package = _in_and_out_of_process("tfrecord (no checksums)", "tfrecord_package")
    yield _compare(title, [_PLAIN, *_tf_data("batch"), *package], videos, folder, "means", 1024)
    peers = [_ours("`shuffle_window=4`", shuffle_window=4), *_tf_data("batch")]
    yield _compare(title, peers, videos, folder, "means", 1024, cold=True)


def many_shards(folder: Path) -> Iterator[str]:
    """The same in as many shards as a real split has, each of a thirtieth of the real size."""
    videos, title = REAL_SHARDS * VIDEOS_PER_SMALL_SHARD, f"Video level, {REAL_SHARDS:,} small shards"
    _write_means(folder, videos, VIDEOS_PER_SMALL_SHARD)
    peers = [_ours("under `ulimit -n 1024`", open_files=1024), *_tf_data("batch")]
    for cold in (False, True):
        yield _compare(title, peers, videos, folder, "means", 1024, cold=cold)


def run(folder: Path) -> Iterator[str]:
    """All the tables."""
    for tables in (video_level, many_shards, frame_level):
        yield from tables(folder / tables.__name__)
