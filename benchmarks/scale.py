"""YouTube-8M's index and plan at a tenth of its size and at full size: 3,844 shards, 3.9 million videos.

The records are tiny, of one frame, and the shards are hard links to one file: each is indexed and opened on its own,
but nothing waits for a disk. Each stage runs in a fresh process.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from batchwell.batch.containers import Batch
from batchwell.datamodules import YouTube8MDataModule
from batchwell.models.metrics.youtube8m import YouTube8MMetrics
from batchwell.synthetic.youtube8m import write_youtube8m
from benchmarks.harness import peak_megabytes, table

FULL_SHARDS = 3844
VIDEOS_PER_SHARD = 1012
FULL_SCORED_VIDEOS = 1_112_356
BATCHES_READ = 400

Figures = dict[str, float]


def _datamodule(folder: Path, **options: Any) -> YouTube8MDataModule:
    return YouTube8MDataModule(folder, val_files=None, cache_dir=folder / "cache", **options)


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _indexing(folder: Path) -> Figures:
    return {
        "prepare_data, first time, s": _seconds(_datamodule(folder).prepare_data),
        "prepare_data, again, s": _seconds(_datamodule(folder).prepare_data),
    }


def _training(folder: Path) -> Figures:
    imported, datamodule = peak_megabytes(), _datamodule(folder)
    figures = {"setup, s": _seconds(lambda: datamodule.setup("fit")), "Videos": len(datamodule.train_dataset)}
    loader = datamodule.train_dataloader()
    figures["An epoch's plan, s"] = _seconds(lambda: next(iter(loader.sampler)))
    for _ in islice(loader, BATCHES_READ):
        pass
    figures["Index and plan, peak MB above imports"] = peak_megabytes() - imported
    return figures


def _workers(folder: Path) -> Figures:
    datamodule = _datamodule(folder, num_workers=1, multiprocessing_context="fork", transforms=[_note_private_memory])
    datamodule.setup("fit")
    megabytes = [batch["private_mb"] for batch in islice(datamodule.train_dataloader(), BATCHES_READ)]
    return {
        "A worker's private MB, after 20 batches": megabytes[19],
        f"A worker's private MB, after {BATCHES_READ} batches": megabytes[-1],
    }


def _scoring(videos: int) -> Figures:
    imported, metrics = peak_megabytes(), YouTube8MMetrics()
    scores = torch.rand(128, metrics.num_classes)
    labels = scores + torch.rand_like(scores) / 100 > 1.006
    for start in range(0, videos, len(scores)):
        metrics.update(scores[: videos - start], labels[: videos - start])
    return {
        "Videos scored": videos,
        "Computing the scores, s": _seconds(metrics.compute),
        "Scoring, peak MB above imports": peak_megabytes() - imported,
    }


def _note_private_memory(batch: Batch) -> Batch:
    kilobytes = re.findall(r"Private_Dirty:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text())[0]
    return batch | {"private_mb": int(kilobytes) * 1024 / 1e6}


def measure(folder: Path, share: float) -> Figures:
    """All the figures, for this share of the full size."""
    sizes = {"train_videos": VIDEOS_PER_SHARD, "videos_per_shard": VIDEOS_PER_SHARD, "val_videos": 0, "test_videos": 0}
    write_youtube8m(folder, level="frame", min_frames=1, max_frames=1, **sizes)
    for number in range(1, round(share * FULL_SHARDS)):
        os.link(folder / "train0000.tfrecord", folder / f"train{number:04d}.tfrecord")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        stages = [pool.submit(stage, folder) for stage in (_indexing, _training, _workers)]
        stages.append(pool.submit(_scoring, round(share * FULL_SCORED_VIDEOS)))
        return {name: value for stage in stages for name, value in stage.result().items()}


def run(folder: Path) -> Iterator[str]:
    """The table. A cost that grows linearly has a ratio near 10."""
    tenth, full = measure(folder / "tenth", 0.1), measure(folder / "full", 1)
    rows = []
    for name, value in full.items():
        shown = [f"{figure:,.0f}" if figure >= 30 else f"{figure:.2g}" for figure in (tenth[name], value)]
        rows.append([name, *shown, f"{value / tenth[name]:.1f}"])
    yield table("YouTube-8M at scale", ["", "A tenth", "Full size", "Ratio"], rows)
