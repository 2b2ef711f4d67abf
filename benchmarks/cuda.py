"""Feeding a GPU. Each part runs alone within a time budget, and prints and saves each row as it ends.

python -m benchmarks.cuda [feeding] [models] [mnist-dreg] ... [--minutes 7] [--output runs/cuda.jsonl]
"""

import argparse
import json
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from batchwell.cli import main as batchwell
from batchwell.datamodules import YouTube8MDataModule, data_folder
from batchwell.runs.choosing import split_configs
from batchwell.runs.parsing import BatchwellCLI
from batchwell.synthetic import write_youtube8m
from benchmarks.training import JOBS, quiet_trainer, write_corpora

BATCH_SIZE, WARM_UP_STEPS = 128, 3

Rows = Iterator[dict[str, Any]]


def feeding(folder: Path, seconds: float, device: str) -> Rows:
    """Epochs of synthetic frame-level videos into device memory, alone and beside a fixed load."""
    videos = int(min(4096, 10 * seconds))
    sizes = {"train_videos": videos, "val_videos": 0, "test_videos": 0, "min_frames": 150, "max_frames": 300}
    frames = write_youtube8m(folder / "frames", **sizes)
    datamodule = YouTube8MDataModule(frames, val_files=None, batch_size=BATCH_SIZE, cache_dir=folder / "cache")
    num_bytes = sum(path.stat().st_size for path in frames.glob("train*"))
    host = torch.empty(num_bytes, dtype=torch.uint8, pin_memory=device == "cuda")
    matrix = torch.randn((8192, 8192) if device == "cuda" else (64, 64), device=device, dtype=torch.bfloat16)

    def load(steps: int = 1) -> None:
        for _ in range(10 * steps):
            matrix @ matrix

    ways: dict[str, Callable[[], float]] = {
        "floor: one pinned copy": lambda: _seconds(lambda: host.to(device, non_blocking=True, copy=True), device),
        "the loader, to padded float32": lambda: _epoch_seconds(datamodule, lambda: None, device, seconds / 4),
        "a fixed load alone": lambda: _seconds(lambda: load(-(-videos // BATCH_SIZE)), device),
        "the loader and that load": lambda: _epoch_seconds(datamodule, load, device, seconds / 4),
    }
    for name, measure in ways.items():
        epoch = measure()
        yield {"work": name, "videos per second": round(videos / epoch), "GB per second": num_bytes / epoch / 1e9}


def models(folder: Path, seconds: float, device: str) -> Rows:
    """Each shipped model on synthetic data: its rate, and the share of time in which the device waits for a batch."""
    deadline = time.monotonic() + seconds
    write_corpora(folder, scale=8 if device == "cuda" else 1)
    for done, (name, (corpus, _, batch_size)) in enumerate(JOBS.items()):
        flags = [f"--data.data_dir={folder / corpus}", f"--data.cache_dir={folder / 'cache'}"]
        flags += [f"--data.batch_size={128 if device == 'cuda' else batch_size}"] if batch_size else []
        cli, clock = BatchwellCLI(*split_configs(["--config", name, *flags])), _StepClock(device)
        share = timedelta(seconds=max(deadline - time.monotonic(), 0) / (len(JOBS) - done))
        trainer = quiet_trainer(
            accelerator=device, max_epochs=10**6, max_time=share, min_steps=WARM_UP_STEPS + 2, callbacks=[clock]
        )
        trainer.fit(cli.model, cli.datamodule)
        yield {"config": name, **clock.figures()}


def score(config: str, folder: Path, seconds: float, device: str) -> Rows:
    """Trains and tests a config on its real data, in `BATCHWELL_DATA`. The budget may cut its schedule short."""
    options = [f"--config={config}", f"--trainer.default_root_dir={folder}", f"--trainer.accelerator={device}"]
    options += ["--trainer.devices=1", "--trainer.enable_progress_bar=false"]
    options += [
        f"--data.data_dir={data_folder(None) / 'audioset'}" if "audioset" in config else "--data.download=false"
    ]
    start = time.perf_counter()
    batchwell(["fit", *options, f"--trainer.max_time={json.dumps({'seconds': int(0.7 * seconds)})}"])
    minutes = (time.perf_counter() - start) / 60
    batchwell(["test", *options])
    results = json.loads((folder / "results.json").read_bytes())
    yield {
        "minutes of training": minutes,
        "cut short": 60 * minutes >= int(0.7 * seconds),
        "steps": results["protocol"]["training_steps"],
        **results["metrics"],
    }


WHOLE_BENCHMARKS = ("mnist-dreg", "audioset-attention", "an4-ctc", "mnist-conv", "static-mnist-conv")
PARTS = {"feeding": feeding, "models": models, **{name: partial(score, name) for name in WHOLE_BENCHMARKS}}


def main(args: list[str] | None = None) -> None:
    """Runs the parts that are named, or all. One that fails does not stop the next."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help=", ".join(PARTS))
    parser.add_argument("--minutes", type=float, default=7, help="the budget of each part")
    parser.add_argument("--output", type=Path, default=Path("runs/cuda.jsonl"), help="where rows are appended")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this script out")
    options = parser.parse_args(args)
    if not {*options.parts} <= {*PARTS} or (options.device == "cuda" and not torch.cuda.is_available()):
        parser.error(f"this needs a CUDA device, and parts out of {', '.join(PARTS)}")
    card, failed = torch.cuda.get_device_name() if options.device == "cuda" else "cpu", []
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for name in options.parts or PARTS:
        try:
            with tempfile.TemporaryDirectory() as folder:
                for row in PARTS[name](Path(folder), 60 * options.minutes, options.device):
                    line = json.dumps({"part": name, "device": card, "torch": torch.__version__, **row})
                    print(line, flush=True)
                    with options.output.open("a", encoding="utf-8") as file:
                        print(line, file=file)
        except (Exception, SystemExit):
            traceback.print_exc()
            failed.append(name)
    if failed:
        raise SystemExit(f"These parts failed: {', '.join(failed)}")


class _StepClock(Callback):
    """Marks the start and end of each step in the device's own queue, which makes nothing wait."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.marks: list[Any] = []
        self.sizes: list[int] = []

    def on_train_batch_start(self, trainer: Trainer, model: LightningModule, batch: Any, batch_idx: int) -> None:
        self.sizes.append(len(batch["index"]))
        self._mark()

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._mark()

    def figures(self) -> dict[str, Any]:
        """The time between steps holds the loader's work, and a little of Lightning's."""
        torch.get_device_module(self.device).synchronize()
        marks, sizes = self.marks[2 * WARM_UP_STEPS - 1 :], self.sizes[WARM_UP_STEPS:]
        spans = [a.elapsed_time(b) / 1000 if self.device == "cuda" else b - a for a, b in pairwise(marks)]
        rate, waiting = sum(sizes) / sum(spans), sum(spans[::2]) / sum(spans)
        return {"steps": len(sizes), "examples per second": round(rate, 1), "share between steps": round(waiting, 4)}

    def _mark(self) -> None:
        self.marks.append(torch.cuda.Event(enable_timing=True) if self.device == "cuda" else time.perf_counter())
        if self.device == "cuda":
            self.marks[-1].record()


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
        torch.get_device_module(self.device).synchronize()
        if self.trainer.is_last_batch:
            self.times.append(time.perf_counter())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())


def _epoch_seconds(datamodule: YouTube8MDataModule, step: Callable[[], object], device: str, budget: float) -> float:
    consumer = _Consumer(step)
    quiet_trainer(accelerator=device, min_epochs=2, max_epochs=6, max_time=timedelta(seconds=budget)).fit(
        consumer, datamodule
    )
    return statistics.median(end - start for start, end in pairwise(consumer.times))


def _seconds(work: Callable[[], object], device: str) -> float:
    times = []
    for _ in range(7):
        work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter())
    return statistics.median(end - start for start, end in pairwise(times[1:]))


if __name__ == "__main__":
    main()
