"""YouTube-8M as PyTorch users read it today: with the tfrecord package, or record by record from pickles."""

import pickle
import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tfrecord.iterator_utils import shuffle_iterator
from tfrecord.reader import tfrecord_loader
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.harness import Work
from benchmarks.video_work import BIAS, NUM_CLASSES, SCALE, SHUFFLE_BUFFER, WIDTHS, Form, epoch_of

Video = dict[str, Any]


def tfrecord_package(folder: Path, batch_size: int, form: Form, workers: int) -> Work:
    """The package's reader and shuffle buffer, with the files dealt to the workers."""

    def videos(files: list[Path]) -> Iterator[Video]:
        return iter(shuffle_iterator((video for path in files for video in _records(path, form)), SHUFFLE_BUFFER))

    return _loader(sorted(folder.glob("train*")), videos, batch_size, form, workers)


def numpy_on_pickles(folder: Path, batch_size: int, form: Form, workers: int) -> Work:
    """Paddle's method, a pickle at a time and shuffled within it, but in float32."""

    def videos(files: list[Path]) -> Iterator[Video]:
        for path in files:
            with path.open("rb") as file:
                entries = pickle.load(file)
            random.shuffle(entries)
            for entry in entries:
                frames = {"rgb": entry["feature"][: entry["nframes"]], "audio": entry["audio"][: entry["nframes"]]}
                yield {"id": entry["video"].decode(), "labels": entry["label"], **frames}

    return _loader(sorted(folder.glob("pickles/*")), videos, batch_size, form, workers)


def _records(path: Path, form: Form) -> Iterator[Video]:
    context = {"id": "byte", "labels": "int"}
    if form == "means":
        for record in tfrecord_loader(str(path), None, context | {"mean_rgb": "float", "mean_audio": "float"}):
            means = {name: record[f"mean_{name}"] for name in WIDTHS}
            yield {"id": bytes(record["id"]).decode(), "labels": record["labels"], **means}
        return
    for record, lists in tfrecord_loader(str(path), None, context, sequence_description=dict.fromkeys(WIDTHS, "byte")):
        frames = {name: np.frombuffer(b"".join(lists[name]), np.uint8).reshape(-1, WIDTHS[name]) for name in WIDTHS}
        yield {"id": bytes(record["id"]).decode(), "labels": record["labels"], **frames}


class _Stream(IterableDataset[Video]):
    def __init__(self, files: list[Path], videos: Callable[[list[Path]], Iterator[Video]]) -> None:
        self.files, self.videos = files, videos

    def __iter__(self) -> Iterator[Video]:
        worker = get_worker_info()
        files = self.files[worker.id :: worker.num_workers] if worker else self.files
        return self.videos(random.sample(files, len(files)))


def _collate(videos: list[Video], form: Form) -> dict[str, Any]:
    arrays = {"labels": np.zeros((len(videos), NUM_CLASSES), np.float32)}
    for row, video in zip(arrays["labels"], videos, strict=True):
        row[video["labels"]] = 1
    if form == "means":
        arrays |= {name: np.stack([video[name] for video in videos]) for name in WIDTHS}
    else:
        lengths = arrays["rgb_lengths"] = np.array([len(video["rgb"]) for video in videos])
        for name, width in WIDTHS.items():
            arrays[name] = np.zeros((len(videos), lengths.max(), width), np.uint8 if form == "bytes" else np.float32)
            for row, video in zip(arrays[name], videos, strict=True):
                frames = video[name]
                row[: len(frames)] = frames if form == "bytes" else frames.astype(np.float32) * SCALE + BIAS
    return {"id": [video["id"] for video in videos]} | {name: torch.from_numpy(arrays[name]) for name in arrays}


def _loader(
    files: list[Path], videos: Callable[[list[Path]], Iterator[Video]], batch_size: int, form: Form, workers: int
) -> Work:
    options: dict[str, Any] = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    collate = partial(_collate, form=form)
    loader = DataLoader(_Stream(files, videos), batch_size, collate_fn=collate, num_workers=workers, **options)
    return epoch_of(loader.__iter__)
