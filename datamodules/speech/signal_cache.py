"""The cached signals of a split: all frames end to end in one mapped array.

They are computed in parts, on all cores. The parts wait in a workspace that outlives a kill or a bad file, and are
then normalised and joined, each being removed as it is copied.
"""

import json
import shutil
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from tqdm.auto import tqdm

from batchwell.batch.offsets import array_offsets
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.speech.source import Source
from batchwell.datamodules.storage.arrays import MappedArray
from batchwell.datamodules.storage.cache import CacheEntry, is_out_of_space
from batchwell.datamodules.storage.parallel import run_in_parallel
from batchwell.saving.plain import without_numpy
from batchwell.saving.private_folders import user_id
from batchwell.saving.whole_files import write_whole

VERSION = 3
PART_SIZE = 64
_LEAST_STD = 1e-5  # a feature that varies less is constant, and is left unscaled

Statistics = dict[str, list[float]]  # the `mean` and `std` of each feature
Normalization = Statistics | Literal["own", "speaker"] | None


class StoredSignals:
    """Opens a built `SignalCache`.

    Attributes:
        features: All frames, `[N, D]`.
        rows: The source's row of each utterance that was kept.
        frame_counts: The number of frames of each.
        sample_counts: The number of samples of each.
        checksums: Of what each was made from.
        speakers: Who speaks each, or "".
        statistics: Those of the features as they were given.
        applied: The statistics that all stored features have been normalised by, if any.
        notices: For each, the number of utterances that it concerns, and the first one's file.
    """

    def __init__(self, folder: Path) -> None:
        facts = json.loads((folder / "facts.json").read_bytes())
        self.statistics: Statistics = facts["statistics"]
        self.applied: Statistics | None = facts["applied"]
        self.notices: dict[str, tuple[int, str]] = facts["notices"]
        self.speakers: NDArray[np.object_] = np.array(facts["speakers"], object)[np.load(folder / "speakers.npy")]
        self.features = MappedArray(folder / "features.npy")
        self.rows, self.frame_counts, self.sample_counts, self.checksums = np.load(folder / "columns.npy")


class SignalCache:
    """The entry of a source's signals. Features may be stored normalised, which spares every epoch that pass.

    Args:
        cache_dir: The root of the cache.
        source: The utterances.
        version: Its `signal_version()`, which is costly to take.
        normalization: By given statistics, by the signals' own, by each speaker's, or none.
        speed: How fast the audio is played.
    """

    def __init__(
        self, cache_dir: Path, source: Source, version: Any, normalization: Normalization, speed: float = 1.0
    ) -> None:
        self.source, self.normalization, self.speed = source, normalization, speed
        options = [version, normalization, speed]
        self.entry = CacheEntry(cache_dir, "speech/signals", version=VERSION, options=options, origins=source.origins)

    def build(self, title: str) -> None:
        """Fills the entry, unless that is done. `title` heads the progress bar."""
        self.entry.build(partial(self._write, title))

    def open(self) -> StoredSignals:
        return StoredSignals(self.entry.open())

    def _write(self, title: str, folder: Path) -> None:
        size = len(self.source)
        spans = [range(start, min(start + PART_SIZE, size)) for start in range(0, size, PART_SIZE)]
        # Named after the first utterance alone, so that it is found again when a later one has been corrected.
        workspace = folder.with_name(f"{self._name_of(range(1))}.parts")
        with FileLock(workspace.with_suffix(".parts-lock")):
            parts = [workspace / f"{self._name_of(span)}.npz" for span in spans]
            joined = workspace / f"{self.entry.name}.npy"
            _keep_only(workspace, [*parts, joined])
            try:
                self._compute(title, spans, parts, joined)
                self._join(parts, joined, folder)
            except OSError as error:
                if is_out_of_space(error):  # the entry moves to a spare folder, and the run may need this disk
                    shutil.rmtree(workspace)
                raise
            joined.rename(folder / "features.npy")
            shutil.rmtree(workspace)

    def _name_of(self, rows: range) -> str:
        recipe = [VERSION, user_id(), rows.start, self.source.signal_version(rows), self.normalization, self.speed]
        return digest(json.dumps(without_numpy(recipe), sort_keys=True).encode())

    def _compute(self, title: str, spans: list[range], parts: list[Path], joined: Path) -> None:
        def write_part(number: int) -> None:
            _write_part(self.source, spans[number], self.speed, parts[number])

        has_frames = (_frames_of(part).exists() or joined.exists() for part in parts)
        pending = [number for number, is_there in enumerate(has_frames) if not (is_there and parts[number].exists())]
        done = len(self.source) - sum(len(spans[number]) for number in pending)
        with tqdm(desc=title, total=len(self.source), initial=done, leave=False, mininterval=1) as progress:
            for number in run_in_parallel(write_part, pending):
                progress.update(len(spans[number]))

    def _join(self, parts: list[Path], joined: Path, folder: Path) -> None:
        summary = _Summary(parts, by_speaker=self.normalization == "speaker")
        statistics = {
            name: values.tolist() for name, values in zip(("mean", "std"), _scale(summary.total), strict=True)
        }
        applied = statistics if self.normalization == "own" else self.normalization
        fixed = np.array([applied["mean"], applied["std"]], np.float32) if isinstance(applied, dict) else None
        frame_counts, width = summary.columns[1], summary.total.shape[1]
        joined.touch()
        # Not through a writable mapping, which on a full disk ends the process instead of raising.
        with joined.open("r+b") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (int(frame_counts.sum()), width)}
            np.lib.format.write_array_header_1_0(file, header)
            starts = file.tell() + array_offsets(frame_counts) * width * 4
            for part, rows in zip(map(_frames_of, parts), summary.rows_of_parts, strict=True):
                if not part.exists():  # it was copied before a kill
                    continue
                file.seek(starts[rows.start])
                with part.open("rb") as frames:
                    for row in rows if width else ():
                        values = np.frombuffer(frames.read(frame_counts[row] * width * 4), "<f4").reshape(-1, width)
                        scale = summary.speaker_scale(row, values) if applied == "speaker" else fixed
                        file.write((values if scale is None else (values - scale[0]) / scale[1]).data)
                file.flush()
                part.unlink()
        names, numbers = np.unique(np.array(summary.speakers, object), return_inverse=True)
        np.save(folder / "speakers.npy", numbers)
        np.save(folder / "columns.npy", summary.columns)
        facts = {"statistics": statistics, "applied": None if fixed is None else applied, "notices": summary.notices}
        (folder / "facts.json").write_text(json.dumps({**facts, "speakers": names.tolist()}))


class _Summary:
    """All that the parts hold besides their frames."""

    def __init__(self, parts: Sequence[Path], *, by_speaker: bool) -> None:
        self.speakers: list[str] = []
        self.notices: dict[str, list[Any]] = {}
        self.rows_of_parts: list[range] = []
        self._speaker_moments: dict[str, Any] = defaultdict(float)
        columns, total = [], np.zeros((3, 1))
        for path in parts:
            with np.load(path) as part:
                facts, moments = json.loads(part["facts"].item()), part["moments"]
                columns.append(part["columns"])
            self.rows_of_parts.append(range(len(self.speakers), len(self.speakers) + len(moments)))
            self.speakers += facts["speakers"]
            total = total + moments.sum(0) if len(moments) else total
            for speaker, own in zip(facts["speakers"], moments, strict=True) if by_speaker else ():
                self._speaker_moments[speaker] += own
            for notice, file in facts["notices"]:
                self.notices.setdefault(notice, [0, file])[0] += 1
        if not self.speakers:
            notice, (_, file) = next(iter(self.notices.items()))
            raise ValueError(f"min_seconds and max_seconds leave none of a split's recordings: {file} has {notice}.")
        self.columns, self.total = np.concatenate(columns).T.copy(), total

    def speaker_scale(self, row: int, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """As in Kaldi, an utterance with no speaker is its own."""
        speaker = self.speakers[row]
        return _scale(self._speaker_moments[speaker] if speaker else _moments(features))


def normalized_alone(features: NDArray[np.float32]) -> NDArray[np.float32]:
    """The features of an utterance that is its speaker's only one."""
    mean, std = _scale(_moments(features))
    return np.asarray((features - mean) / std)


def _write_part(source: Source, rows: range, speed: float, path: Path) -> None:
    columns, moments, speakers, notices = [], [], [], list[tuple[str, str]]()
    with write_whole(_frames_of(path)) as unfinished, unfinished.open("wb") as file:
        for row, signal in zip(rows, source.signals(rows, speed), strict=True):
            notices += signal.notices
            if len(signal.features):
                file.write(signal.features.astype("<f4", copy=False).tobytes())
                columns.append((row, len(signal.features), signal.num_samples, signal.checksum))
                moments.append(_moments(signal.features))
                speakers.append(signal.speaker)
    with write_whole(path) as unfinished:
        facts = json.dumps({"speakers": speakers, "notices": notices})
        np.savez(unfinished, columns=np.array(columns, np.int64).reshape(-1, 4), moments=moments, facts=facts)


def _moments(features: NDArray[np.float32]) -> NDArray[np.float64]:
    """The count, the sum and the sum of squares of each feature, `[3, D]`."""
    precise = features.astype(np.float64)
    return np.stack(
        [np.full(features.shape[1], len(features)), precise.sum(0), np.einsum("td,td->d", precise, precise)]
    )


def _scale(moments: NDArray[np.float64]) -> NDArray[np.float32]:
    """The mean and the deviation, `[2, D]`."""
    count, sums, squares = moments
    std = np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 0))
    return np.array([sums / count, np.where(std < _LEAST_STD, 1, std)], np.float32)


def _frames_of(part: Path) -> Path:
    return part.with_suffix(".frames")


def _keep_only(workspace: Path, wanted: Sequence[Path]) -> None:
    workspace.mkdir(0o700, exist_ok=True)
    stems = {path.stem for path in wanted}
    for path in workspace.iterdir():
        if path.stem not in stems:
            path.unlink()
