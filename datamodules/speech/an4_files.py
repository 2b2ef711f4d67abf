"""The files of the AN4 corpus: finding, listing, verifying and downloading them."""

import hashlib
import json
import re
import tarfile
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from batchwell.datamodules.formats.text import read_lines
from batchwell.datamodules.speech.audio import Clip, IncompleteCorpusError, read_clip
from batchwell.datamodules.speech.recording import Recording
from batchwell.datamodules.storage.download import Mirror, download
from batchwell.scores.facts.speech import AN4_DIGESTS, Digests, Half

ARCHIVE = "an4_sphere.tar.gz"
URLS = (
    f"https://dldata-public.s3.us-east-2.amazonaws.com/{ARCHIVE}",
    "https://github.com/cmusphinx/an4/archive/b567d132f43304e70a2b2eca6077f22255311812.tar.gz",
)

_MAX_UNPACKED_BYTES = 1 << 30
_LINE = re.compile(r"(?:<s>)?(.*?)(?:</s>)?\s*\((\S+)\)")


def list_files(root: Path, half: Half) -> list[Path]:
    """The file of audio paths and the file of transcripts."""
    return [root / "etc" / f"an4_{half}.{kind}" for kind in ("fileids", "transcription")]


def find_root(data_dir: Path) -> Path | None:
    """The folder that holds `etc` and `wav`."""
    folders = [data_dir / "an4", data_dir / "AN4", data_dir, *sorted(data_dir.glob("an4-*"))]
    return next((folder.absolute() for folder in folders if any(folder.glob("etc/an4_*.fileids"))), None)


def read_half(root: Path, half: Half) -> Iterator[Recording]:
    """The published training or test utterances."""
    paths, transcripts = list_files(root, half)
    texts = {}
    for number, line in read_lines(transcripts):
        if not (match := _LINE.fullmatch(line)):
            raise ValueError(f"{transcripts}, line {number}: expected 'WORDS (ID)', but got {line[:80]!r}.")
        texts[match[2]] = " ".join(match[1].split())
    for number, line in read_lines(paths):
        place, stem = f"{paths}, line {number}", root / "wav" / line
        audio = next((path for ending in ("sph", "wav", "flac") if (path := Path(f"{stem}.{ending}")).is_file()), None)
        if audio is None or stem.name not in texts:
            lacking = f"line in {transcripts.name}" if audio else f"file {stem}.sph, .wav or .flac"
            raise IncompleteCorpusError(f"{place}: {stem.name} has no {lacking}. Copy the corpus again.")
        yield Recording(stem.name, Clip(str(audio)), texts[stem.name], stem.parent.name, place)


def digests_of(recordings: Sequence[Recording]) -> Digests:
    """They are the same in any format that keeps the samples."""
    audio = hashlib.sha256()
    for recording in recordings:
        audio.update(np.round(read_clip(recording.clip, 16_000)[0] * 32768).astype("<i2").data)
    text = json.dumps([(recording.id, recording.text) for recording in recordings])
    return Digests(audio.hexdigest(), hashlib.sha256(text.encode()).hexdigest())


def install(data_dir: Path, urls: Sequence[str]) -> list[str]:
    """Unpacks the corpus into `data_dir/an4`, from an archive that lies there or else from a download.

    Returns:
        Why each address failed, or nothing if the corpus is in place.
    """
    archive = data_dir / ARCHIVE
    data_dir.mkdir(parents=True, exist_ok=True)
    with FileLock(data_dir / ".an4.lock"):
        if find_root(data_dir):
            return []
        if archive.exists():
            _unpack(archive)
            return []
        failures = download([Mirror(url) for url in urls], archive, _unpack)
        archive.unlink(missing_ok=True)
        return failures


def _unpack(archive: Path) -> None:
    with tempfile.TemporaryDirectory(prefix=".an4-", dir=archive.parent) as folder:
        try:
            with tarfile.open(archive) as packed:
                size = 0
                for member in (member for member in packed if member.isfile()):
                    if (size := size + member.size) > _MAX_UNPACKED_BYTES:
                        raise tarfile.TarError("it is far larger than AN4")
                    packed.extract(member, folder, filter="data")
        except (tarfile.TarError, EOFError, zlib.error) as error:
            raise ValueError(f"{archive} cannot be unpacked ({error}). Remove or replace it.") from error
        root = find_root(Path(folder))
        if not root or not _has_published_audio(root):
            raise ValueError(f"{archive} does not hold AN4's published audio. Remove or replace it.")
        root.rename(archive.with_name("an4"))


def _has_published_audio(root: Path) -> bool:
    return all(digests_of([*read_half(root, half)]).audio == own.audio for half, own in AN4_DIGESTS.items())
