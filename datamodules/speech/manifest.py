"""Reads JSON Lines manifests of recordings and their transcripts."""

import os
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

from batchwell.datamodules.formats.text import read_json_lines
from batchwell.datamodules.speech.audio import IncompleteCorpusError

_EXAMPLE = '{"audio_filepath": "a.wav", "text": "sil hh ay sil"}'
_MAX_OFFSET_SECONDS = 1e7


class Recording(NamedTuple):
    """One line of a manifest. `place` names the file and the line, for messages."""

    id: str
    audio: Path
    symbols: list[str]
    offset: float
    duration: float | None
    place: str


def read_manifest(path: Path, *, needs_text: bool = True) -> list[Recording]:
    """Reads and checks a manifest. Relative paths start from its folder.

    As in NeMo's manifests, a line with an `offset` is the segment of `duration` seconds that starts there.
    """
    if not path.is_file():
        raise FileNotFoundError(f"There is no manifest {path}. It is a file with lines such as {_EXAMPLE}.")
    recordings, lines_by_id = [], dict[str, int]()
    for number, entry in read_json_lines(path):
        place = f"{path}, line {number}"
        if not isinstance(entry, dict):
            raise ValueError(f"{place}: expected an object such as {_EXAMPLE}, but got a {type(entry).__name__}.")
        written = _text(entry, "audio_filepath", place).strip()
        text = _text(entry, "text", place) if needs_text or "text" in entry else ""
        offset, duration = _segment(entry, place)
        name = f"{written}@{offset:g}" if offset else written
        if entry.get("id") is not None:
            name = str(entry["id"]) if type(entry["id"]) is int else _text(entry, "id", place)
            if lines_by_id.setdefault(name, number) != number:
                raise ValueError(f"{place}: the id {name!r} is on line {lines_by_id[name]} too. Ids must differ.")
        # An accented symbol is one symbol, whether the editor composed its characters or not.
        symbols = unicodedata.normalize("NFC", text).split()
        recordings.append(Recording(name, _find_audio(path.parent, written, place), symbols, offset, duration, place))
    if not recordings:
        raise ValueError(f"{path} lists no recordings. Expected lines such as {_EXAMPLE}.")
    return recordings


def _text(entry: dict[str, Any], key: str, place: str) -> str:
    if not isinstance(value := entry.get(key), str):
        found = f"it is {value!r:.80}" if key in entry else f"the keys are {list(entry)!r:.200}"
        raise ValueError(f"{place}: expected the string {key!r}, as in {_EXAMPLE}, but {found}.")
    return value


def _segment(entry: dict[str, Any], place: str) -> tuple[float, float | None]:
    if entry.get("offset") is None:
        return 0.0, None
    for key in ("offset", "duration"):
        value = entry.get(key)
        if value is not None and (type(value) not in (int, float) or not 0 <= value <= _MAX_OFFSET_SECONDS):
            raise ValueError(f"{place}: expected {key!r} to be a number of seconds from 0, but got {value!r:.80}.")
    return entry["offset"], entry.get("duration")


def _find_audio(folder: Path, written: str, place: str) -> Path:
    # Unlike Path's methods, these two do not raise on a name that no file could have.
    candidates = [folder / os.path.expanduser(name) for name in (written, written.replace("\\", "/"))]  # noqa: PTH111
    for candidate in candidates:
        if os.path.isfile(candidate):  # noqa: PTH113
            return candidate
    raise IncompleteCorpusError(
        f"{place}: there is no audio file {str(candidates[0])!r:.400}. Relative paths start from the manifest's folder."
    )
