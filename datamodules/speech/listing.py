"""The cached list of a split's recordings, which spares every later start the parsing and the memory."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from batchwell.batch.offsets import array_offsets
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.speech.audio import Clip, IncompleteCorpusError
from batchwell.datamodules.speech.corpora import Corpus
from batchwell.datamodules.speech.recording import EXAMPLE, Recording
from batchwell.datamodules.storage.arrays import MappedArray
from batchwell.datamodules.storage.cache import CacheEntry
from batchwell.datamodules.storage.stamps import stamp_of

VERSION = 1


def listing_entry(cache_dir: Path, corpora: Sequence[Corpus], *, needs_text: bool) -> CacheEntry:
    """The entry that `write_listing` fills."""
    files, options = [file for corpus in corpora for file in corpus.files], [corpus.options for corpus in corpora]
    return CacheEntry(
        cache_dir,
        "speech/listings",
        version=VERSION,
        sources=files,
        options=[options, needs_text],
        origins=partial(listing_files, corpora),
    )


def listing_files(corpora: Sequence[Corpus]) -> list[Path]:
    """The files that list the recordings, or none if some are listed in memory."""
    return [file for corpus in corpora for file in corpus.files] if all(corpus.files for corpus in corpora) else []


def write_listing(corpora: Sequence[Corpus], folder: Path) -> None:
    """Reads the corpora, one after another, and gives different audio different ids."""
    recordings = with_distinct_ids(list(chain.from_iterable(map(_read_some, corpora))))
    lines = [json.dumps(recording).encode() for recording in recordings]
    np.save(folder / "offsets.npy", array_offsets([len(line) for line in lines]))
    np.save(folder / "lines.npy", np.frombuffer(b"".join(lines), np.uint8))
    (folder / "files.json").write_text(json.dumps(list(dict.fromkeys(each.clip.path for each in recordings))))
    (folder / "clips").write_text(_clips_digest(recordings))


class Listing:
    """Opens what `write_listing` wrote. A recording is parsed only when it is asked for."""

    def __init__(self, folder: Path, listed_in: Sequence[Path]) -> None:
        self.folder, self._listed_in = folder, [str(file) for file in listed_in]
        self._lines, self._offsets = MappedArray(folder / "lines.npy"), MappedArray(folder / "offsets.npy")

    def __len__(self) -> int:
        return len(self._offsets.array) - 1

    def __getitem__(self, row: int) -> Recording:
        start, stop = self._offsets.array[row : row + 2]
        name, clip, *rest = json.loads(self._lines.array[start:stop].tobytes())
        return Recording(name, Clip(*clip), *rest)

    def __iter__(self) -> Iterator[Recording]:
        return map(self.__getitem__, range(len(self)))

    def origins(self) -> list[str]:
        """The files of the listing and of its audio, or none if it came from memory."""
        return [*self._listed_in, *self._audio_files()] if self._listed_in else []

    def audio_version(self, rows: range | None = None) -> str:
        """A digest of the clips and speakers of some rows, or of all, and of their files' sizes and times."""
        if rows is None:
            clips, files = (self.folder / "clips").read_text(), self._audio_files()
        else:
            recordings = [self[row] for row in rows]
            clips, files = _clips_digest(recordings), [recording.clip.path for recording in recordings]
        try:
            stamps = np.fromiter(map(stamp_of, map(os.stat, files)), (np.int64, 3))
        except FileNotFoundError as error:
            place = next(recording.place for recording in self if recording.clip.path == error.filename)
            raise IncompleteCorpusError(f"{place}: there is no audio file {error.filename} any more.") from None
        return digest(clips.encode(), stamps)

    def _audio_files(self) -> list[str]:
        return list(json.loads((self.folder / "files.json").read_bytes()))


def _clips_digest(recordings: Sequence[Recording]) -> str:
    return digest(json.dumps([(recording.clip, recording.speaker) for recording in recordings]).encode())


def _read_some(corpus: Corpus) -> list[Recording]:
    if not (recordings := list(corpus.read())):
        raise ValueError(f"{corpus.name} lists no recordings. Expected entries such as {EXAMPLE}.")
    return recordings


def with_distinct_ids(recordings: list[Recording]) -> list[Recording]:
    """An id that came from the audio's name grows only if other audio has it too."""
    for longer_id in (_id_with_span, _id_with_path):
        clips = defaultdict(set)
        for recording in recordings:
            clips[recording.id].add(recording.clip)
        recordings = [
            each if each.has_own_id or len(clips[each.id]) == 1 else each._replace(id=longer_id(each))
            for each in recordings
        ]
    first: dict[str, Recording] = {}
    for each in (recording for recording in recordings if recording.has_own_id):
        if first.setdefault(each.id, each) is not each:
            raise ValueError(f"{each.place}: the id {each.id!r} is also in {first[each.id].place}. Ids must differ.")
    return recordings


def _id_with_span(recording: Recording) -> str:
    return (recording.id.rpartition("@")[0] if recording.clip.offset else recording.id) + _span(recording.clip)


def _id_with_path(recording: Recording) -> str:
    return recording.clip.path + _span(recording.clip)


def _span(clip: Clip) -> str:
    marks = {"@": clip.offset, "+": clip.duration, "#": clip.channel}
    return "".join(f"{mark}{value:.15g}" for mark, value in marks.items() if value is not None)
