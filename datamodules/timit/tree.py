"""Finds TIMIT's utterances in any of the folder layouts in circulation."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from batchwell.datamodules.speech.audio import IncompleteCorpusError

SYNTHETIC_MARKER = "SYNTHETIC_TIMIT.txt"
MAX_DEPTH = 10  # the deepest copy known has speakers at data/lisa/data/timit/raw/TIMIT/TRAIN/DR1/FCJF0
_AUDIO_ENDINGS = ("wav", "sph", "wav.wav", "flac", "nist", "riff")  # by preference, where an utterance has several
_TEXT_ENDINGS = ("phn", "wrd", "txt")
_SPEAKER_FOLDER = re.compile(r"(?:dr\d-)?([fm][a-z]{3}\d)")
_SENTENCE = re.compile(r"s[aix]\d+")


class TimitFiles(NamedTuple):
    """The file names of one utterance. Either may be missing, which matters only if its split is used."""

    speaker: str
    sentence: str
    under_test: bool
    folder: Path
    labels: str | None
    audio: str | None

    @property
    def id(self) -> str:
        """Speaker and sentence, such as `fvmh0_si836`, since sentences repeat among speakers."""
        return f"{self.speaker}_{self.sentence}"

    def require_paths(self) -> tuple[Path, Path]:
        """The label file and the audio file, or an error that says which is missing."""
        if self.labels is None or self.audio is None:
            lone, lacking = (self.audio, ".PHN") if self.labels is None else (self.labels, "audio")
            raise IncompleteCorpusError(
                f"{self.folder / str(lone)} has no {lacking} file beside it. Copy that again, or remove this one."
            )
        return self.folder / self.labels, self.folder / self.audio


def find_utterances(root: Path) -> list[TimitFiles]:
    """Returns the utterances in or below a folder, sorted by id, whatever the case of the names."""
    found: dict[str, TimitFiles] = {}
    for folder, names in _folders(root):
        for files in _utterances_in(folder, names):
            first = found.setdefault(files.id, files)
            if first is not files:
                raise ValueError(
                    f"Found {files.id} twice, in {first.folder} and {files.folder}. "
                    "Set data_dir to one copy of the corpus."
                )
    if not any(files.labels for files in found.values()):
        raise FileNotFoundError(
            f"Found no .PHN files in or below {root}{'' if root.is_dir() else ', which is not a folder'}. Set data_dir "
            "to your copy of TIMIT (LDC93S1), which is licensed and is never downloaded. To try things without it, "
            "run: batchwell synthesize timit DIR"
        )
    return [found[key] for key in sorted(found)]


def is_synthetic(speaker_folder: Path) -> bool:
    """Whether a folder belongs to a corpus that `write_timit` made."""
    return any((folder / SYNTHETIC_MARKER).exists() for folder in speaker_folder.parents[:3])


def _folders(root: Path) -> Iterator[tuple[Path, list[str]]]:
    visited, deepest = set(), len(root.absolute().parts) + MAX_DEPTH
    for top, subfolders, names in os.walk(root.absolute(), followlinks=True):
        folder = Path(top)
        identity = os.path.realpath(top)  # links may lead to a folder twice, or in a circle
        deeper = identity not in visited and len(folder.parts) < deepest
        subfolders[:] = sorted(name for name in subfolders if deeper and not name.startswith((".", "__MACOSX")))
        if identity not in visited:
            visited.add(identity)
            yield folder, sorted(name for name in names if not name.startswith("."))


def _utterances_in(folder: Path, names: list[str]) -> Iterator[TimitFiles]:
    speaker = _SPEAKER_FOLDER.fullmatch(folder.name.lower())
    if not speaker and not any(name.lower().endswith(".phn") for name in names):
        return
    by_sentence: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        sentence, _, ending = name.lower().partition(".")
        by_sentence[sentence][ending] = name
    under_test = "test" in (part.lower() for part in folder.parts[-3:-1])
    for sentence, endings in by_sentence.items():
        audio = [endings[ending] for ending in _AUDIO_ENDINGS if ending in endings]
        if "phn" in endings:
            audio += [name for ending, name in endings.items() if not ending.startswith(_TEXT_ENDINGS)]
        elif not (audio and _SENTENCE.fullmatch(sentence)):
            continue
        name = speaker[1] if speaker else folder.name.lower()
        yield TimitFiles(name, sentence, under_test, folder, endings.get("phn"), audio[0] if audio else None)
