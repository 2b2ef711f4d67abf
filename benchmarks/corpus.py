"""A speech corpus of LibriSpeech's size: preparing it, going on after a kill, and starting a second time.

It has 280,000 utterances in LibriSpeech's layout, with transcripts as long as LibriSpeech's. The audio is tiny, and
within a chapter it is hard links to one file. Each stage runs in a fresh process, and imports are not timed.
"""

import io
import json
import os
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch

from batchwell.datamodules import SpeechDataModule
from batchwell.datamodules.speech.signal_table import PART_SIZE
from benchmarks.harness import peak_megabytes, table

CHAPTERS, UTTERANCES_PER_CHAPTER, WORDS_PER_UTTERANCE = 2800, 100, 33
SHARE_BEFORE_KILL = 0.5


def write_corpus(folder: Path, chapters: int) -> None:
    """The folder `libri`, and the same utterances in `manifest.jsonl`."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice(list("ETAOINSHRDLU"), rng.integers(2, 8))) for _ in range(5000)], object)
    folder.mkdir(exist_ok=True)
    with (folder / "manifest.jsonl").open("w") as manifest:
        for number in range(chapters):
            speaker, chapter = 1000 + number // 2, 10_000 + number
            (place := folder / "libri" / str(speaker) / str(chapter)).mkdir(parents=True)
            names = [f"{speaker}-{chapter}-{row:04}" for row in range(UTTERANCES_PER_CHAPTER)]
            texts = [" ".join(row) for row in rng.choice(words, (len(names), WORDS_PER_UTTERANCE))]
            soundfile.write(sound := io.BytesIO(), rng.normal(0, 0.1, rng.integers(400, 1200)), 16_000, format="FLAC")
            first, *others = paths = [place / f"{name}.flac" for name in names]
            first.write_bytes(sound.getvalue())
            for path in others:
                os.link(first, path)
            (place / f"{speaker}-{chapter}.trans.txt").write_text("\n".join(map("{} {}".format, names, texts)))
            rows = zip(map(str, paths), texts, names, [str(speaker)] * len(names), strict=True)
            keys = ("audio_filepath", "text", "id", "speaker")
            manifest.writelines(json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in rows)


def _datamodule(folder: Path, corpus: str = "libri", cache: str = "cache") -> SpeechDataModule:
    return SpeechDataModule(folder / corpus, units="characters", max_frames=200, cache_dir=folder / cache)


def _prepare(folder: Path, *names: str, cores: int | None = None) -> tuple[float, float]:
    """The seconds taken, and the mean number of cores that were busy."""
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        torch.set_num_threads(cores)  # it has counted the cores already
    start, used = time.perf_counter(), _cpu_seconds()
    _datamodule(folder, *names).prepare_data()
    return (seconds := time.perf_counter() - start), (_cpu_seconds() - used) / seconds


def _cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def _start(folder: Path, corpus: str) -> tuple[float, float, float]:
    """The seconds up to the first training batch, and the peak memory, in all and above imports."""
    imported, start, datamodule = peak_megabytes(), time.perf_counter(), _datamodule(folder, corpus)
    datamodule.prepare_data()
    datamodule.setup("fit")
    assert datamodule.spec["splits"]["train"] >= len(next(iter(datamodule.train_dataloader()))["id"])
    return time.perf_counter() - start, peak_megabytes(), peak_megabytes() - imported


def _prepare_until_killed(folder: Path, utterances: int) -> None:
    process = get_context("spawn").Process(target=_prepare, args=(folder, "libri", "killed"))
    process.start()
    while process.is_alive() and len(list(folder.glob("killed/**/[!.]*.npz"))) * PART_SIZE < utterances:
        time.sleep(0.1)
    process.kill()
    process.join()


def _fresh(stage: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(stage, *arguments, **options).result()


def run(folder: Path) -> Iterator[str]:
    """The tables. Cores and the kill are compared on a tenth of the corpus."""
    write_corpus(tenth := folder / "tenth", CHAPTERS // 10)
    times = {"A tenth, one core": _fresh(_prepare, tenth, "libri", "one core", cores=1)}
    times["A tenth, all cores"] = _fresh(_prepare, tenth)
    _prepare_until_killed(tenth, round(SHARE_BEFORE_KILL * CHAPTERS // 10 * UTTERANCES_PER_CHAPTER))
    times[f"A tenth, after a kill at {SHARE_BEFORE_KILL:.0%}"] = _fresh(_prepare, tenth, "libri", "killed")
    write_corpus(full := folder / "full", CHAPTERS)
    times["Full size, all cores"] = _fresh(_prepare, full)
    times["Full size, the same audio in a manifest"] = _fresh(_prepare, full, "manifest.jsonl")
    rows = [[name, f"{seconds:.1f}", f"{busy:.1f}"] for name, (seconds, busy) in times.items()]
    yield table("Preparing 280,000 utterances", ["", "Seconds", "Cores busy"], rows)

    rows = []
    for name, corpus in {"LibriSpeech folder": "libri", "Manifest": "manifest.jsonl"}.items():
        seconds, peak, above = np.median([_fresh(_start, full, corpus) for _ in range(3)], axis=0)
        rows.append([name, f"{seconds:.1f}", f"{peak:,.0f} ({above:,.0f})"])
    header = ["", "Seconds to the first batch, median of 3", "Peak MB (above imports)"]
    yield table("A second start on 280,000 utterances", header, rows)
