"""The record that every corpus is read into, and how the named fields of a manifest, table or dict make one."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from batchwell.datamodules.speech.audio import Clip, IncompleteCorpusError

EXAMPLE = '{"audio_filepath": "a.wav", "text": "sil hh ay sil"}'

# Each field's names, by preference: ours and NeMo's, then those of Common Voice, SpeechBrain and Hugging Face.
_NAMES = {
    "audio": ("audio_filepath", "audio", "wav", "path", "file"),
    "text": ("text", "transcript", "transcription", "sentence", "wrd", "words"),
    "speaker": ("speaker", "speaker_id", "spk_id", "client_id"),
    "channel": ("channel", "channel_selector"),
    **{name: (name,) for name in ("id", "offset", "duration", "start", "end", "stop")},
}
_FIELD_OF_NAME = {name: (field, rank) for field, names in _NAMES.items() for rank, name in enumerate(names)}
_MAX_TIME = 1e12


class Alignment(NamedTuple):
    """The sample at which each symbol of a transcript starts, and the sample at which the last ends."""

    starts: list[int]
    end: int


class Recording(NamedTuple):
    """One utterance of a corpus.

    Attributes:
        id: Its name.
        clip: Its audio.
        text: What is said, as it was written, or None if that is not known.
        speaker: Who says it, or "".
        place: Where it is listed, for messages.
        has_own_id: Whether the corpus gives the id, which otherwise comes from the audio's name.
        alignment: When each symbol of `text` sounds, if that is known. The audio is then never resampled.
    """

    id: str
    clip: Clip
    text: str | None
    speaker: str
    place: str
    has_own_id: bool = True
    alignment: Alignment | None = None


def known_fields(entry: Mapping[str, Any]) -> dict[str, Any]:
    """The values that make a recording, by our names. As in exported tables, null, NaN or a blank means none."""
    found = sorted((*_FIELD_OF_NAME[name], value) for name, value in entry.items() if name in _FIELD_OF_NAME)
    fields = {field: value for field, _, value in reversed(found) if not _is_absent(value)}
    if any(field == "text" and isinstance(value, str) for field, _, value in found):
        fields.setdefault("text", "")  # nothing is said
    if "wav" in entry and not fields.keys() & {"offset", "start"}:
        fields.pop("duration", None)  # SpeechBrain only sorts by it
    return fields


def parse_entry(entry: Any, place: str, folders: Sequence[Path], *, needs_text: bool) -> Recording:
    """Checks a line of a manifest, a row of a table or a dict. Relative paths start from one of `folders`."""
    if not isinstance(entry, Mapping):
        raise ValueError(f"{place}: expected an object such as {EXAMPLE}, but got a {type(entry).__name__}.")
    fields = known_fields(entry)
    for field in ("audio", "text") if needs_text else ("audio",):
        if not isinstance(value := fields.get(field), str | PurePath):
            found = f"the keys are {list(entry)!r:.200}" if value is None else f"it is {value!r:.80}"
            raise ValueError(f"{place}: expected the string {_NAMES[field][0]!r}, as in {EXAMPLE}, but {found}.")
    written, text = str(fields["audio"]).strip(), fields.get("text")
    clip = make_clip(find_audio(written, folders, place), fields, place)
    own_id = str(fields.get("id", ""))
    name = own_id or (f"{written}@{clip.offset:g}" if clip.offset else written)
    speaker = str(fields.get("speaker", "")).strip()
    return Recording(name, clip, text if isinstance(text, str) else None, speaker, place, bool(own_id))


def make_clip(path: str, fields: Mapping[str, Any], place: str) -> Clip:
    """The part of a file that the fields name. Times are seconds, except that `start` and `stop` count samples."""
    offset, start, duration, end, stop, channel = (
        _number(fields, name, place) for name in ("offset", "start", "duration", "end", "stop", "channel")
    )
    if stop is not None:
        if stop % 1 or (start or 0) % 1:
            raise ValueError(f"{place}: start and stop count samples, but got {start} and {stop}. For seconds use end.")
        end, duration = None if stop == (start or 0) else stop, None  # SpeechBrain reads to the end if they are equal
    if offset is not None and start is not None and offset != start:
        raise ValueError(f"{place}: offset is {offset:g}, but start is {start:g}. Remove one of them.")
    offset = start if offset is None else offset
    if end is not None:
        offset = offset or 0
        if end <= offset:
            raise ValueError(f"{place}: it ends at {end:g}, which is not after its start at {offset:g}.")
        if duration and abs(duration - (end - offset)) > 0.1:
            raise ValueError(f"{place}: it runs from {offset:g} to {end:g}, but duration is {duration:g}. Remove one.")
        duration = round(end - offset, 9)
    # As in NeMo, a duration of 0 means the rest of the file.
    return Clip(path, offset, duration or None, None if channel is None else int(channel), stop is not None)


def find_audio(written: str, folders: Sequence[Path], place: str) -> str:
    """The absolute path of an audio file, as a listing wrote it."""
    if written.endswith("|"):
        raise ValueError(
            f"{place}: {written!r:.200} is a command, and batchwell runs nothing from a data file. Name the audio file "
            "itself, as WAV, FLAC, MP3 and SPHERE are read at any rate, or run the command once and name its output."
        )
    name = written.removeprefix("$data_root").lstrip("/\\") if written.startswith("$data_root") else written
    for folder in folders:
        # Unlike Path's methods, these do not raise on a name that no file could have.
        for spelling in (name, name.replace("\\", "/")):
            if os.path.isfile(path := os.path.join(folder, os.path.expanduser(spelling))):  # noqa: PTH111, PTH113, PTH118
                return path
    raise IncompleteCorpusError(
        f"{place}: there is no audio file {written!r:.400}. Relative paths start from "
        f"{' or '.join(map(str, folders))}; audio_dir names another folder."
    )


def _number(fields: Mapping[str, Any], name: str, place: str) -> float | None:
    value = fields.get(name)
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    if value is None or (name == "end" and value == -1):  # Kaldi's way to say the file's end
        return None
    is_number = isinstance(value, Real) and not isinstance(value, bool) and not value < 0 and value < _MAX_TIME
    if not is_number or (name == "channel" and value % 1):
        kind = "a whole number from 0" if name == "channel" else "a number from 0, such as 1.5"
        raise ValueError(f"{place}: expected {name!r} to be {kind}, but got {fields[name]!r:.80}.")
    return float(value)


def _is_absent(value: Any) -> bool:
    return (
        not value.strip()
        if isinstance(value, str)
        else value is None or (isinstance(value, float) and math.isnan(value))
    )
