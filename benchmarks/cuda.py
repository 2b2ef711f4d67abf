"""Feeding a GPU: YouTube-8M into device memory, transfer beside compute, and a DReG run on real MNIST."""

import json
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule

from batchwell.cli import main
from batchwell.datamodules import YouTube8MDataModule
from batchwell.synthetic import write_youtube8m
from benchmarks.harness import table
from benchmarks.training import quiet_trainer

NUM_VIDEOS, BATCH_SIZE, PASSES = 4096, 128, 5
PAPERS_NLL = 84.78


def run(folder: Path) -> Iterator[str]:
    """The DReG run takes eight minutes and needs MNIST, in `BATCHWELL_DATA` or by download."""
    if not torch.cuda.is_available():
        yield "### CUDA\n\nNot run: there is no CUDA device.\n"
        return
    yield feeding(folder)
    yield dreg(folder)


def feeding(folder: Path) -> str:
    """Times epochs of synthetic frame-level videos, alone and beside a fixed load on the GPU."""
    sizes = {"train_videos": NUM_VIDEOS, "val_videos": 1, "test_videos": 1, "min_frames": 150, "max_frames": 300}
    datamodule = YouTube8MDataModule(
        write_youtube8m(folder / "frames", **sizes), batch_size=BATCH_SIZE, cache_dir=folder / "cache"
    )
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)

    def load() -> None:
        for _ in range(10):
            matrix @ matrix

    loading, both = (_epoch_seconds(datamodule, step) for step in (lambda: None, load))
    computing = _seconds(lambda: [load() for _ in range(NUM_VIDEOS // BATCH_SIZE)])
    num_bytes = sum(path.stat().st_size for path in (folder / "frames").glob("train*"))
    pinned = torch.empty(num_bytes, dtype=torch.uint8).pin_memory()
    copying = _seconds(lambda: pinned.to("cuda", non_blocking=True))
    rows = [
        [name, f"{1000 * seconds:,.0f}", f"{NUM_VIDEOS / seconds:,.0f}", f"{num_bytes / seconds / 1e9:.1f}"]
        for name, seconds in {
            "Floor: one pinned copy of as many bytes": copying,
            "The loader, to padded float32 on the device": loading,
            "A fixed load of matrix products, alone": computing,
            "The loader and that load together": both,
        }.items()
    ]
    title = f"Frame-level YouTube-8M into one {torch.cuda.get_device_name()}, batch {BATCH_SIZE}"
    return table(title, ["", f"ms an epoch, median of {PASSES}", "videos/s", "GB/s"], rows)


def dreg(folder: Path) -> str:
    """Runs the shipped config as it stands, and scores its last checkpoint once."""
    options = ["--config=mnist-dreg", f"--trainer.default_root_dir={folder / 'dreg'}", "--trainer.devices=1"]
    start = time.perf_counter()
    main(["fit", *options, "--trainer.enable_progress_bar=false"])
    minutes = (time.perf_counter() - start) / 60
    main(["test", *options])
    scores = json.loads((folder / "dreg" / "results.json").read_text())["metrics"]
    verdict = "met" if scores["test/nll"] < PAPERS_NLL else "**missed**"
    row = [
        f"{minutes:.1f}",
        f"{scores['test/nll']:.2f}",
        f"{scores['test/active_units']:.0f}",
        f"{PAPERS_NLL}, {verdict}",
    ]
    title = f"`mnist-dreg` on one {torch.cuda.get_device_name()}"
    return table(title, ["Minutes of training", "Test NLL, L_5000", "Active units", "Target"], [row])


class _Consumer(LightningModule):
    """Takes each batch on the device, and times the epochs."""

    def __init__(self, step: Callable[[], object]) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.step = step
        self.times: list[float] = []

    def training_step(self, batch: Any) -> None:
        self.step()

    def on_train_epoch_end(self) -> None:
        torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())


def _epoch_seconds(datamodule: YouTube8MDataModule, step: Callable[[], object]) -> float:
    consumer = _Consumer(step)
    quiet_trainer(accelerator="cuda", max_epochs=PASSES + 1).fit(consumer, datamodule)
    return statistics.median(end - start for start, end in pairwise(consumer.times))


def _seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(PASSES + 2):
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter())
    return statistics.median(end - start for start, end in pairwise(times[1:]))
