"""YouTube-8M: shuffled, checked epochs beside tf.data, the tfrecord package and Paddle's way with pickles.

The shards are synthetic, of the real record sizes, and in the page cache.
"""

import os
import pickle
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from crc32c import crc32c

from batchwell.buffers import recycled_empty
from batchwell.datamodules import YouTube8MDataModule
from batchwell.synthetic.youtube8m import write_youtube8m
from benchmarks.harness import TENSORFLOW_PYTHON, Side, Work, compare
from benchmarks.video_work import Form, epoch_of

FRAME_LEVEL_VIDEOS = 3072
VIDEO_LEVEL_VIDEOS = 65536


def _datamodule(folder: Path, batch_size: int, form: Form) -> YouTube8MDataModule:
    datamodule = YouTube8MDataModule(
        folder, val_files=None, batch_size=batch_size, dequantize=form != "bytes", cache_dir=folder / "cache"
    )
    datamodule.prepare_data()
    datamodule.setup("fit")
    return datamodule


def ours(folder: Path, batch_size: int, form: Form) -> Work:
    """The public datamodule with its defaults."""
    return epoch_of(_datamodule(folder, batch_size, form).train_dataloader().__iter__)


def floor(folder: Path, batch_size: int, form: Form) -> Work:
    """Reads and checksums the files in order, and fills batches of the final size with a constant."""
    batches = _datamodule(folder, batch_size, form).train_dataloader()
    sizes = [sum(batch[name].nbytes for name in ("rgb", "audio", "labels")) for batch in batches]
    block = memoryview(bytearray(1 << 18))

    def read_and_fill() -> None:
        for path in folder.glob("train*"):
            with path.open("rb", buffering=0) as file:
                while size := file.readinto(block):
                    crc32c(block[:size])
        for size in sizes:
            recycled_empty((size,), torch.uint8).zero_()

    return Work(read_and_fill)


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


def _tf_data(target: float, *ways: str) -> list[Side]:
    setup = "benchmarks.video_tensorflow:tf_data"
    return [Side(f"tf.data, parsing by {way}", setup, target, TENSORFLOW_PYTHON, {"parse_by": way}) for way in ways]


def _in_and_out_of_process(name: str, function: str, target: float | None = None) -> list[Side]:
    return [
        Side(f"{name}, {workers} workers", f"benchmarks.video_peers:{function}", target, options={"workers": workers})
        for workers in (0, min(len(os.sched_getaffinity(0)), 8))
    ]


def _compare(title: str, peers: list[Side], videos: int, folder: Path, form: Form, batch_size: int = 128) -> str:
    return compare(
        f"{title}, batch {batch_size}",
        Side("batchwell", "benchmarks.video:ours"),
        peers,
        amount=videos,
        unit="videos/s",
        floor=Side("read, checksum and fill, one after the other", "benchmarks.video:floor"),
        arguments={"folder": folder, "batch_size": batch_size, "form": form},
        tolerance=1e-5,
    )


def frame_level(folder: Path) -> Iterator[str]:
    """The tables for padded floats and padded bytes, on videos of 150 to 300 frames."""
    videos = FRAME_LEVEL_VIDEOS
    write_youtube8m(folder, train_videos=videos, val_videos=0, test_videos=0, min_frames=150, max_frames=300)
    _write_pickles(folder)
    package = _in_and_out_of_process("tfrecord (no checksums)", "tfrecord_package")
    numpy = _in_and_out_of_process("NumPy on pickles", "numpy_on_pickles", 5)
    peers = [*_tf_data(3, "record", "batch"), *package, *numpy]
    yield _compare("Frame-level YouTube-8M, padded float32", peers, videos, folder, "floats")
    peers = [*_tf_data(2.5, "record", "batch"), *package]
    yield _compare("Frame-level YouTube-8M, padded bytes", peers, videos, folder, "bytes")


def video_level(folder: Path) -> Iterator[str]:
    """The tables for mean features, at the datamodule's batch size and at the baselines'."""
    videos = VIDEO_LEVEL_VIDEOS
    sizes = {"train_videos": videos, "val_videos": 0, "test_videos": 0, "videos_per_shard": 1024}
    write_youtube8m(folder, level="video", min_frames=3, max_frames=3, **sizes)
    peers = [*_tf_data(1, "batch"), *_in_and_out_of_process("tfrecord (no checksums)", "tfrecord_package", 4)]
    for batch_size in (128, 1024):
        yield _compare("Video-level YouTube-8M", peers, videos, folder, "means", batch_size)


def run(folder: Path) -> Iterator[str]:
    """All the tables."""
    yield from frame_level(folder / "frame")
    yield from video_level(folder / "video")
