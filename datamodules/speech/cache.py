"""The cached form of a split of speech: all frames end to end in one mapped array, beside their labels."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwell.datamodules.storage.arrays import ArrayWriter, MappedArray
from batchwell.datamodules.storage.cache import digest

VERSION = 2
UNALIGNED = -1
_BLOCK_FRAMES = 4096
_LEAST_STD = 1e-5  # a feature that varies less is constant, and is left unscaled

Statistics = dict[str, list[float]]  # the `mean` and `std` of each feature


class Utterance(NamedTuple):
    """What is cached of one utterance.

    Attributes:
        id: Its name.
        features: float32 `[T, D]`.
        symbols: Its labels.
        source_checksum: Of what the features were made from. Their own last bits differ between processors.
        positions: For each frame, the number of its label in `symbols` or `UNALIGNED`; None without an alignment.
    """

    id: str
    features: NDArray[np.float32]
    symbols: list[str]
    source_checksum: int
    positions: NDArray[np.int64] | None = None


def write_utterances(
    folder: Path, utterances: Iterable[Utterance], normalize_by: Statistics | Literal["own"] | None
) -> None:
    """Streams utterances into a folder. Features may be stored normalised, which spares every epoch that pass."""
    ids: list[str] = []
    frame_counts, label_counts, labels, positions, checksums = [], [], [], [], []
    numbers: dict[str, int] = {}
    sums = squares = np.zeros(1)
    frames = ArrayWriter(folder / "features.npy")
    for name, features, symbols, source_checksum, alignment in utterances:
        frames.append(features)
        precise = features.astype(np.float64)
        sums, squares = sums + precise.sum(0), squares + np.einsum("td,td->d", precise, precise)
        ids.append(name)
        checksums.append(source_checksum)
        frame_counts.append(len(features))
        label_counts.append(len(symbols))
        labels += [numbers.setdefault(symbol, len(numbers)) for symbol in symbols]
        if alignment is not None:
            positions.append(alignment.astype(np.int32))
    std = np.sqrt(np.maximum(squares / frames.length - (sums / frames.length) ** 2, 0))
    own = {"mean": sums / frames.length, "std": np.where(std < _LEAST_STD, 1, std)}
    statistics = {name: values.astype(np.float32).tolist() for name, values in own.items()}
    applied = statistics if normalize_by == "own" else normalize_by
    if applied is not None:
        _normalize(frames.path, applied, len(sums))
    counts = {"frame_counts": frame_counts, "label_counts": label_counts, "labels": labels, "checksums": checksums}
    for name, values in counts.items():
        np.save(folder / f"{name}.npy", np.array(values, np.int64))
    if positions:
        np.save(folder / "positions.npy", np.concatenate(positions))
    facts = {"ids": ids, "symbols": list(numbers), "statistics": statistics, "applied": applied}
    (folder / "utterances.json").write_text(json.dumps(facts), encoding="utf-8")


class StoredUtterances:
    """Opens what `write_utterances` wrote.

    Attributes:
        ids: The name of each utterance.
        features: All frames, `[N, D]`.
        frame_counts: The number of frames of each utterance.
        symbols: The symbols that occur.
        labels: All labels end to end, as numbers in `symbols`.
        label_counts: The number of labels of each utterance.
        positions: For each frame, the position of its label within its utterance, if there are alignments.
        statistics: Those of the features as they were given.
        applied: The statistics that the stored features have been normalised by, if any.
        checksums: Of the source of each utterance.
    """

    def __init__(self, folder: Path) -> None:
        facts = json.loads((folder / "utterances.json").read_bytes())
        self.ids: list[str] = facts["ids"]
        self.symbols: list[str] = facts["symbols"]
        self.statistics: Statistics = facts["statistics"]
        self.applied: Statistics | None = facts["applied"]
        self.features = MappedArray(folder / "features.npy")
        self.positions = MappedArray(folder / "positions.npy") if (folder / "positions.npy").exists() else None
        self.frame_counts, self.label_counts, self.labels, self.checksums = (
            np.load(folder / f"{name}.npy") for name in ("frame_counts", "label_counts", "labels", "checksums")
        )
        self.fingerprint = digest(json.dumps([self.ids, self.symbols]).encode(), self.frame_counts, self.labels)


def _normalize(path: Path, statistics: Statistics, width: int) -> None:
    # Not through a writable mapping, which on a full disk ends the process instead of raising.
    mean, std = np.array(statistics["mean"], np.float32), np.array(statistics["std"], np.float32)
    with path.open("r+b") as file:
        file.seek(np.load(path, mmap_mode="r").offset)
        while block := file.read(_BLOCK_FRAMES * width * 4):
            file.seek(-len(block), 1)
            file.write(((np.frombuffer(block, np.float32).reshape(-1, width) - mean) / std).data)
