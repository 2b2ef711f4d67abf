"""Readers of corpora as they are distributed: manifests, tables, Kaldi and LibriSpeech folders, and lists of dicts."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from batchwell.datamodules.formats.delimited import is_table, read_table
from batchwell.datamodules.formats.text import read_json_lines, read_lines
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.speech.audio import Clip, IncompleteCorpusError
from batchwell.datamodules.speech.recording import (
    EXAMPLE,
    Recording,
    find_audio,
    known_fields,
    make_clip,
    parse_entry,
)

Part = Path | list[Mapping[str, Any]]

_KALDI_FILES = ("wav.scp", "segments", "text", "utt2spk")
_AUDIO_NAME = re.compile(r"\.(?:flac|mp3|ogg|opus|sph|wav)\b", re.IGNORECASE)


class Corpus(NamedTuple):
    """Recordings that have been found but not read.

    Attributes:
        name: What to call them in a message.
        files: The files that list them.
        options: All else that decides them, as JSON values.
        read: Makes them.
    """

    name: str
    files: list[Path]
    options: Any
    read: Callable[[], Iterator[Recording]]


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
        roots, contents = folders(Path()), _digest_of_dicts(part)
        return Corpus(name, [], [name, contents, repr(roots)], partial(_read_dicts, part, name, roots, needs_text))
    if part.is_file():
        roots = folders(part.parent, *[part.parent / "clips"] * is_table(part))
        files, read = [part], partial(_read_table if is_table(part) else _read_manifest, part, roots, needs_text)
    elif (part / "wav.scp").is_file():
        roots = folders(Path(), part.resolve().parent.parent)  # a recipe runs two levels above data/train
        files = [part / file for file in _KALDI_FILES if (part / file).exists()]
        read = partial(_read_kaldi, part, roots, needs_text)
    else:
        roots, transcripts = [part.absolute()], _librispeech_transcripts(part)
        files = [*transcripts, *(file.parent for file in transcripts)]  # a folder's time shows that a file was added
        read = partial(_read_librispeech, transcripts)
    return Corpus(str(part), files, [str(part), repr(roots)], read)


def _digest_of_dicts(entries: Sequence[Any]) -> str:
    known = [known_fields(entry) if isinstance(entry, Mapping) else None for entry in entries]
    return digest(ascii(known).encode())


def _read_dicts(entries: Sequence[Any], name: str, folders: list[Path], needs_text: bool) -> Iterator[Recording]:
    for number, entry in enumerate(entries):
        yield parse_entry(entry, f"{name}, item {number}", folders, needs_text=needs_text)


def _read_manifest(path: Path, folders: list[Path], needs_text: bool) -> Iterator[Recording]:
    for number, entry in read_json_lines(path):
        yield parse_entry(entry, f"{path}, line {number}", folders, needs_text=needs_text)


def _read_table(path: Path, folders: list[Path], needs_text: bool) -> Iterator[Recording]:
    for number, row in read_table(path, unquoted_column="client_id"):  # Common Voice quotes nothing
        if any("\n" in cell and _AUDIO_NAME.search(cell) for cell in row.values()):
            raise ValueError(
                f"{path}, line {number}: a quotation mark joins this row to the next. In CSV, write it twice and put "
                "marks around the whole cell."
            )
        yield parse_entry(row, f"{path}, line {number}", folders, needs_text=needs_text)


def _read_kaldi(folder: Path, folders: list[Path], needs_text: bool) -> Iterator[Recording]:
    scripts, segments, texts, speakers = (_keyed_lines(folder / name) for name in _KALDI_FILES)
    audio = {name: find_audio(written, folders, place) for name, (written, place) in scripts.items()}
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
    return make_clip(audio[words[0]], dict(zip(("start", "end", "channel"), words[1:], strict=False)), place)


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
