"""The recordings that a command's arguments name."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from batchwell.datamodules.formats.delimited import is_table
from batchwell.datamodules.formats.text import read_lines
from batchwell.datamodules.speech.audio import Clip
from batchwell.datamodules.speech.corpora import find_corpus
from batchwell.datamodules.speech.recording import Recording, with_distinct_ids
from batchwell.datamodules.timit.phone_labels import read_phone_labels

# Those that libsndfile cannot read are listed too, so that they are refused and not passed over.
_AUDIO_ENDING = re.compile(r"\.(aac|aiff?|au|caf|flac|m4a|mp3|nist|oga|ogg|opus|sph|w64|wav|webm|wma)")


def find_recordings(paths: Sequence[Path], *, needs_text: bool) -> list[Recording]:
    """The recordings of audio files, folders of them, manifests, tables and Kaldi folders."""
    recordings = [each for path in paths for each in _recordings_of(path.expanduser(), needs_text)]
    counts = Counter(recording.id for recording in recordings)
    return with_distinct_ids(
        [
            each._replace(id=each.place) if counts[each.id] > 1 and each.place == each.clip.path else each
            for each in recordings
        ]
    )


def transcript_of(recording: Recording, *, takes_phones: bool) -> str:
    """Its listed text, else that of the file beside it: TIMIT's `.phn` for a model of its phones, `.lab` or `.txt`."""
    if recording.text is not None:
        return recording.text
    for path in transcript_files(Path(recording.clip.path), takes_phones):
        if path.suffix.lower() == ".phn":
            phones, _ = read_phone_labels(path)
            return " ".join(phones)
        return " ".join(line for _, line in read_lines(path)).removeprefix(f"{path.stem}\t")  # as transcribe writes it
    raise ValueError("There is no transcript beside it, as .lab or .txt. Add one, or give --text or a manifest.")


def transcript_files(audio: Path, takes_phones: bool) -> Iterator[Path]:
    """The transcripts beside an audio file, by preference."""
    endings = [".phn", ".lab", ".txt"] if takes_phones else [".lab", ".txt"]
    paths = (audio.with_suffix(spelling) for ending in endings for spelling in (ending, ending.upper()))
    return filter(Path.is_file, paths)


def _recordings_of(path: Path, needs_text: bool) -> Iterator[Recording]:
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    is_manifest = not {".json", ".jsonl"}.isdisjoint(suffix.lower() for suffix in path.suffixes[-2:])
    is_folder_corpus = (path / "wav.scp").exists() or (needs_text and any(path.glob("*/*/*.trans.txt")))
    if is_folder_corpus or (path.is_file() and (is_manifest or is_table(path))):
        yield from find_corpus(path, str(path), None, needs_text=needs_text).read()
        return
    files = [path] if not path.is_dir() else sorted(file for file in path.rglob("*") if _is_audio(file, path))
    if not files:
        raise FileNotFoundError(f"Found no audio files in or below {path}.")
    for file in files:
        name = file.relative_to(path if path.is_dir() else path.parent).with_suffix("").as_posix()
        yield Recording(name, Clip(str(file)), None, "", str(file), has_own_id=False)


def _is_audio(file: Path, folder: Path) -> bool:
    is_hidden = any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)
    return bool(_AUDIO_ENDING.fullmatch(file.suffix.lower())) and not is_hidden and not file.is_dir()
