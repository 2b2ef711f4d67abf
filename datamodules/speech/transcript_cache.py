"""The cached transcripts of a split. Apart from the signals, they can change without those being computed again."""

import json
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, count, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from batchwell.datamodules.loading.digests import digest_stream
from batchwell.datamodules.speech.source import Transcript
from batchwell.datamodules.storage.arrays import ArrayWriter, MappedArray

VERSION = 1
_BLOCK_UTTERANCES, _BLOCK_LABELS = 1024, 1 << 20


def write_transcripts(transcripts: Iterable[Transcript], frame_counts: NDArray[np.int64], folder: Path) -> None:
    """Streams transcripts into a folder."""
    ids, label_counts, pending = list[str](), list[int](), iter(transcripts)
    numbers: dict[str, int] = defaultdict(count().__next__)
    labels, positions = ArrayWriter(folder / "labels.npy"), ArrayWriter(folder / "positions.npy")
    while block := list(islice(pending, _BLOCK_UTTERANCES)):
        ids += [each.id for each in block]
        label_counts += [len(each.symbols) for each in block]
        symbols = chain.from_iterable(each.symbols for each in block)
        labels.append(np.fromiter(map(numbers.__getitem__, symbols), np.int32))
        if aligned := [each.positions for each in block if each.positions is not None]:
            positions.append(np.concatenate(aligned).astype(np.int32))
    np.save(folder / "label_counts.npy", np.array(label_counts, np.int64))
    # Checkpoints hold this digest, so it stays that of the labels as int64.
    stored = MappedArray(labels.path).array
    blocks = (stored[start : start + _BLOCK_LABELS].astype(np.int64) for start in range(0, len(stored), _BLOCK_LABELS))
    fingerprint = digest_stream(chain([json.dumps([ids, list(numbers)]).encode(), frame_counts], blocks))
    (folder / "facts.json").write_text(json.dumps({"ids": ids, "symbols": list(numbers), "fingerprint": fingerprint}))


class StoredTranscripts:
    """Opens what `write_transcripts` wrote.

    Attributes:
        ids: The name of each utterance.
        symbols: The symbols that occur.
        labels: All labels end to end, as numbers in `symbols`.
        label_counts: The number of labels of each utterance.
        positions: For each frame, the position of its label within its utterance, if there are alignments.
        fingerprint: A digest of the ids, the labels and the numbers of frames.
    """

    def __init__(self, folder: Path) -> None:
        facts = json.loads((folder / "facts.json").read_bytes())
        self.ids: list[str] = facts["ids"]
        self.symbols: list[str] = facts["symbols"]
        self.fingerprint: str = facts["fingerprint"]
        self.labels, self.label_counts = MappedArray(folder / "labels.npy"), np.load(folder / "label_counts.npy")
        self.positions = MappedArray(folder / "positions.npy") if (folder / "positions.npy").exists() else None
