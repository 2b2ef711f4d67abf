"""The cached list of a split's recordings, which spares every later start the parsing and the memory."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from batchwell.datamodules.loading.dataset import BatchDataset, Indices
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.speech.audio import Clip, IncompleteCorpusError
from batchwell.datamodules.speech.corpora import Corpus
from batchwell.datamodules.speech.recording import EXAMPLE, Alignment, Recording
from batchwell.datamodules.storage.cache import CacheEntry
from batchwell.datamodules.storage.stamps import stamp_of
from batchwell.datamodules.storage.table import Table, TableWriter

VERSION = 2
_BLOCK_RECORDINGS = 1024


def listing_entry(cache_dir: Path, corpora: Sequence[Corpus], *, needs_text: bool) -> CacheEntry:
    """The entry that `write_listing` fills."""
    files = [file for corpus in corpora for file in corpus.files]
    options = [[corpus.options for corpus in corpora], needs_text]
    origins = partial(_listed_in, corpora)
    return CacheEntry(cache_dir, "speech/listings", version=VERSION, sources=files, options=options, origins=origins)


def write_listing(corpora: Sequence[Corpus], name: str, folder: Path) -> None:
    """Writes the corpora, one after another, as a table whose fingerprint is the `name` of its entry."""
    recordings = with_distinct_ids(list(chain.from_iterable(map(_read_some, corpora))))
    writer = TableWriter(folder)
    for start in range(0, len(recordings), _BLOCK_RECORDINGS):
        block = recordings[start : start + _BLOCK_RECORDINGS]
        writer.append({"recording": [*map(json.dumps, block)], "file": [each.clip.path for each in block]})
    writer.finish({"clips": _clips_digest(recordings), "listed_in": _listed_in(corpora)}, fingerprint=name)


def read_recordings(listing: BatchDataset, rows: Indices | None = None) -> Iterator[Recording]:
    """Parses some rows of a listing, or of a view of one; by default all."""
    rows = np.arange(len(listing)) if rows is None else rows
    for start in range(0, len(rows), _BLOCK_RECORDINGS):
        for line in listing.read(rows[start : start + _BLOCK_RECORDINGS])["recording"]:
            name, clip, text, speaker, place, has_own_id, times = json.loads(line)
            yield Recording(name, Clip(*clip), text, speaker, place, has_own_id, Alignment(*times) if times else None)


def listing_origins(listing: Table) -> list[str]:
    """The files of a listing and of its audio, or none if any of it came from memory."""
    listed_in = listing.facts["listed_in"]
    return [*listed_in, *_audio_files(listing)] if listed_in else []


def audio_version(listing: Table, rows: range | None) -> str:
    """A digest of the clips and speakers of some rows, or of all, and of their files' sizes and times."""
    if rows is None:
        clips, files = listing.facts["clips"], _audio_files(listing)
    else:
        recordings = list(read_recordings(listing, np.array(rows)))
        clips, files = _clips_digest(recordings), [recording.clip.path for recording in recordings]
    try:
        stamps = np.fromiter(map(stamp_of, map(os.stat, files)), (np.int64, 3))
    except FileNotFoundError as error:
        place = next(each.place for each in read_recordings(listing) if each.clip.path == error.filename)
        raise IncompleteCorpusError(f"{place}: there is no audio file {error.filename} any more.") from None
    return digest(clips.encode(), stamps)


def _listed_in(corpora: Sequence[Corpus]) -> list[str]:
    if not all(corpus.files for corpus in corpora):  # some are listed in memory
        return []
    return [os.path.realpath(file) for corpus in corpora for file in corpus.files]


def _audio_files(listing: Table) -> list[str]:
    return list(dict.fromkeys(listing.columns["file"].texts()))


def _clips_digest(recordings: Sequence[Recording]) -> str:
    return digest(json.dumps([(each.clip, each.speaker, each.alignment is None) for each in recordings]).encode())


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
