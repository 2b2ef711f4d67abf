"""Readers of corpora as they are distributed: manifests, tables, Kaldi and LibriSpeech folders, and lists of dicts."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from numbers import Real
from pathlib import Path, PurePath
from typing import Any

from batchwell.datamodules.formats.delimited import is_table, read_table
from batchwell.datamodules.formats.text import read_json_lines, read_lines
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.speech.audio import Clip, IncompleteCorpusError
from batchwell.datamodules.speech.recording import EXAMPLE, Corpus, Recording

Part = Path | list[Mapping[str, Any]]

_KALDI_FILES = ("wav.scp", "segments", "text", "utt2spk")
_AUDIO_NAME = re.compile(r"\.(?:flac|mp3|ogg|opus|sph|wav)\b", re.IGNORECASE)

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


def parts_of(split: str, given: object) -> list[Part]:
    """Sorts a split's argument into paths and lists of dicts."""
    parts: list[Part] = []
    if given is None or (isinstance(given, str) and not given):
        return parts
    if isinstance(given, list | tuple) and not given:
        raise ValueError(f"{split} is an empty list. Pass None if there is no such split.")
    items = given if isinstance(given, list | tuple) else [given]
    for are_dicts, run in groupby(items, lambda item: isinstance(item, Mapping)):
        for item in [list(run)] if are_dicts else run:
            if not isinstance(item, str | os.PathLike | list | tuple):
                raise TypeError(
                    f"{split} takes a path, a list of dicts or a list of those, but got a {type(item).__name__}. "
                    'Convert a table with list(dataset) or frame.to_dict("records").'
                )
            parts.append(list(item) if isinstance(item, list | tuple) else Path(item).expanduser())
    return parts


def find_corpus(part: Part, name: str, audio_dir: Path | None, *, needs_text: bool) -> Corpus:
    """Tells what a part of a split is. `name` is what to call a list of dicts."""

    def folders(*usual: Path) -> list[Path]:
        return list(dict.fromkeys(folder.absolute() for folder in ([audio_dir] if audio_dir else usual)))

    if isinstance(part, list):
        roots, fields = folders(Path()), [_known_fields(each) if isinstance(each, Mapping) else None for each in part]
        read = partial(_read_entries, part, name, roots, needs_text)
        return Corpus(name, [], [name, digest(ascii(fields).encode()), repr(roots)], read)
    if part.is_file():
        roots = folders(part.parent, part.parent / "clips") if is_table(part) else folders(part.parent)
        files, read = [part], partial(_read_entries, part, name, roots, needs_text)
    elif (part / "wav.scp").is_file():
        roots = folders(Path(), part.resolve().parent.parent)  # a recipe runs two levels above data/train
        files = [part / file for file in _KALDI_FILES if (part / file).exists()]
        read = partial(_read_kaldi, part, roots, needs_text)
    else:
        roots, transcripts = [part.absolute()], _librispeech_transcripts(part)
        files = [*transcripts, *(file.parent for file in transcripts)]  # a folder's time shows that a file was added
        read = partial(_read_librispeech, transcripts)
    return Corpus(str(part), files, [str(part), repr(roots)], read)


def _read_entries(part: Part, name: str, folders: list[Path], needs_text: bool) -> Iterator[Recording]:
    """Reads a list of dicts, a table or a manifest."""
    entries: Iterator[tuple[int, Any]]
    if isinstance(part, list):
        place, entries = f"{name}, item", enumerate(part)
    else:
        place, entries = f"{part}, line", _table_rows(part) if is_table(part) else read_json_lines(part)
    for number, entry in entries:
        yield _parse_entry(entry, f"{place} {number}", folders, needs_text=needs_text)


def _table_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    for number, row in read_table(path, unquoted_column="client_id"):  # Common Voice quotes nothing
        if any("\n" in cell and _AUDIO_NAME.search(cell) for cell in row.values()):
            raise ValueError(
                f"{path}, line {number}: a quotation mark joins this row to the next. In CSV, write it twice and put "
                "marks around the whole cell."
            )
        yield number, row


def _read_kaldi(folder: Path, folders: list[Path], needs_text: bool) -> Iterator[Recording]:
    scripts, segments, texts, speakers = (_keyed_lines(folder / name) for name in _KALDI_FILES)
    audio = {name: _find_audio(written, folders, place) for name, (written, place) in scripts.items()}
    listed, list_name = (segments, "segments") if (folder / "segments").exists() else (scripts, "wav.scp")
    if lone := next((name for name in texts if name not in listed), None):
        raise IncompleteCorpusError(f"{texts[lone][1]}: {lone!r} is not in {list_name}. Add it, or remove this line.")
    for name, (rest, place) in listed.items():
        if needs_text and name not in texts:
            raise IncompleteCorpusError(f"{place}: {name!r} is not in {folder / 'text'}. Add it, or remove this line.")
        clip = _kaldi_segment(rest, audio, place) if listed is segments else Clip(audio[name])
        yield Recording(name, clip, texts.get(name, [None])[0], speakers.get(name, [""])[0], place)


def _kaldi_segment(line: str, audio: Mapping[str, str], place: str) -> Clip:
    if len(words := line.split()) not in (3, 4):
        raise ValueError(f"{place}: expected 'UTTERANCE RECORDING START END', but the id is followed by {line!r:.80}.")
    if words[0] not in audio:
        raise IncompleteCorpusError(f"{place}: the recording {words[0]!r} is not in wav.scp. Add it.")
    return _make_clip(audio[words[0]], dict(zip(("start", "end", "channel"), words[1:], strict=False)), place)


def _keyed_lines(path: Path) -> dict[str, tuple[str, str]]:
    """By each line's first word: the rest of the line, and its place. A file that is absent has none."""
    lines: dict[str, tuple[str, str]] = {}
    for number, line in read_lines(path) if path.exists() else ():
        key, rest = [*line.split(maxsplit=1), ""][:2]
        if key in lines:
            raise ValueError(f"{path}, line {number}: the id {key!r} is also in {lines[key][1]}. Ids must differ.")
        lines[key] = rest, f"{path}, line {number}"
    return lines


def _librispeech_transcripts(folder: Path) -> list[Path]:
    # By name, since a search would list every audio file.
    chapters = sorted(path for path in folder.glob("[!._]*/[!._]*") if path.is_dir())
    files = [chapter / f"{chapter.parent.name}-{chapter.name}.trans.txt" for chapter in chapters]
    if any(file.exists() for file in files):
        if lone := next((file for file in files if not file.exists() and _audio_in(file.parent)), None):
            raise IncompleteCorpusError(f"{lone.parent} has no {lone.name}. Copy that again, or remove the chapter.")
        return [file for file in files if file.exists()]
    if parts := sorted({file.parents[2].name for file in folder.glob("*/*/*/*.trans.txt")}):
        raise ValueError(f"{folder} holds the parts {', '.join(parts)}. Name the folder of one, or a list of them.")
    if folder.is_dir():
        raise ValueError(
            f"{folder} is neither a Kaldi data folder, with wav.scp, nor a LibriSpeech folder, with "
            "SPEAKER/CHAPTER/SPEAKER-CHAPTER.trans.txt. For a manifest or a table, name the file itself."
        )
    raise FileNotFoundError(
        f"There is no manifest, table or folder {folder}. A manifest is a file with lines such as {EXAMPLE}."
    )


def _read_librispeech(transcripts: list[Path]) -> Iterator[Recording]:
    for file in transcripts:
        chapter, lines = file.parent.absolute(), _keyed_lines(file)
        audio = _audio_in(chapter)
        if lone := sorted(audio.keys() - lines.keys()):
            raise IncompleteCorpusError(f"{audio[lone[0]]} has no line in {file.name}. Add one, or remove the file.")
        for name, (text, place) in lines.items():
            if name not in audio:
                raise IncompleteCorpusError(f"{place}: there is no audio file {name}.flac beside it. Copy that again.")
            yield Recording(name, Clip(audio[name]), text, chapter.parent.name, place)


def _audio_in(chapter: Path) -> dict[str, str]:
    return {path.stem: str(path) for ending in ("wav", "flac") for path in chapter.glob(f"[!.]*.{ending}")}


def _known_fields(entry: Mapping[str, Any]) -> dict[str, Any]:
    """The values that make a recording, by our names. As in exported tables, null, NaN or a blank means none."""
    found = sorted((*_FIELD_OF_NAME[name], value) for name, value in entry.items() if name in _FIELD_OF_NAME)
    fields = {field: value for field, _, value in reversed(found) if not _is_absent(value)}
    if any(field == "text" and isinstance(value, str) for field, _, value in found):
        fields.setdefault("text", "")  # nothing is said
    if "wav" in entry and not fields.keys() & {"offset", "start"}:
        fields.pop("duration", None)  # SpeechBrain only sorts by it
    return fields


def _parse_entry(entry: Any, place: str, folders: Sequence[Path], *, needs_text: bool) -> Recording:
    """Checks a line of a manifest, a row of a table or a dict. Relative paths start from one of `folders`."""
    if not isinstance(entry, Mapping):
        raise ValueError(f"{place}: expected an object such as {EXAMPLE}, but got a {type(entry).__name__}.")
    fields = _known_fields(entry)
    for field in ("audio", "text") if needs_text else ("audio",):
        if not isinstance(value := fields.get(field), str | PurePath):
            found = f"the keys are {list(entry)!r:.200}" if value is None else f"it is {value!r:.80}"
            raise ValueError(f"{place}: expected the string {_NAMES[field][0]!r}, as in {EXAMPLE}, but {found}.")
    written, text = str(fields["audio"]).strip(), fields.get("text")
    clip = _make_clip(_find_audio(written, folders, place), fields, place)
    own_id = str(fields.get("id", ""))
    name = own_id or (f"{written}@{clip.offset:g}" if clip.offset else written)
    speaker = str(fields.get("speaker", "")).strip()
    return Recording(name, clip, text if isinstance(text, str) else None, speaker, place, bool(own_id))


def _make_clip(path: str, fields: Mapping[str, Any], place: str) -> Clip:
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


def _find_audio(written: str, folders: Sequence[Path], place: str) -> str:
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
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))
