"""The commands `transcribe` and `align`."""

import argparse
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

from tqdm.auto import tqdm

from batchwell.commands.trained import TrainedRun, parse_run_arguments, run_parser
from batchwell.datamodules.speech.recording import Recording
from batchwell.runs.outputs import write_output
from batchwell.transcription.formats import FORMATS, Timed
from batchwell.transcription.inputs import find_recordings, transcript_files, transcript_of
from batchwell.transcription.pieces import Pieces, Stretch, hear
from batchwell.transcription.recognizer import Recognizer
from batchwell.transcription.timing import align, recognize

log = logging.getLogger(__name__)

_FORMAT_OF_ENDING = {".txt": "text", ".jsonl": "jsonl", ".json": "jsonl", ".ctm": "ctm", ".textgrid": "textgrid"}
_MAX_PIECE_SECONDS = 600


def main(command: str, args: Sequence[str]) -> None:
    """Writes each recording's tokens. One that fails is reported, and the others are still written."""
    options, flags = parse_run_arguments(_parser(command), args)
    aligns, output = command == "align", options.output and options.output.expanduser()
    kind = options.format or _FORMAT_OF_ENDING.get(output and output.suffix.lower(), "ctm" if aligns else "text")
    if not (
        1 <= options.piece_seconds <= _MAX_PIECE_SECONDS and 0 <= options.overlap_seconds <= options.piece_seconds / 2
    ):
        raise ValueError(
            f"--piece_seconds must be from 1 to {_MAX_PIECE_SECONDS}, and --overlap_seconds at most half of it."
        )
    recordings = _recordings(options, aligns)
    is_folder = kind == "textgrid" and output and output.suffix.lower() != ".textgrid"
    if kind == "textgrid" and len(recordings) > 1 and not is_folder:
        raise ValueError("A TextGrid holds one recording. Name a folder for them with --output.")
    if output and (output.is_file() if is_folder else output.is_dir()):
        raise ValueError(f"--output must name a {'folder' if is_folder else 'file'} here, and {output} is none.")

    audio = [Path(recording.clip.path) for recording in recordings]
    inputs = (*options.audio, *audio, *(path for each in audio if aligns for path in transcript_files(each, True)))
    if output and output.is_file() and any(path.exists() and output.samefile(path) for path in inputs):
        raise ValueError(f"{output} is one of the inputs. Name another --output.")

    run = TrainedRun(command, options, flags)
    steps = (getattr(run.datamodule, name, None) for name in ("transforms", "device_transforms"))
    sizes = Pieces(options.piece_seconds, options.overlap_seconds, options.batch_seconds)
    failed: list[Recording] = []
    results = _results(Recognizer(run.model, *steps), recordings, sizes, aligns, failed)
    if is_folder:
        for timed in results:
            write_output(
                output / f"{_file_name(timed.recording.id)}.TextGrid", [FORMATS[kind](timed)], "times", is_trial=False
            )
    elif output and (output.is_file() or not output.exists()):
        write_output(output.resolve(), map(FORMATS[kind], results), "transcripts", is_trial=False)
    else:  # the terminal, a pipe or a device
        with output.open("w", encoding="utf-8") if output else nullcontext(sys.stdout) as stream:
            for timed in results:
                tqdm.write(FORMATS[kind](timed), stream, end="")
    if failed:
        raise ValueError(f"{len(failed)} of the {len(recordings)} recording(s) failed, as reported above.")


def _parser(command: str) -> argparse.ArgumentParser:
    parser, usual = run_parser(command, "--model.decoder"), Pieces()
    parser.add_argument(
        "audio", nargs="+", type=Path, metavar="AUDIO", help="Audio files, folders, manifests or tables."
    )
    parser.add_argument("-o", "--output", type=Path, help="A file, or a folder for TextGrids; by default the terminal.")
    parser.add_argument("--format", type=str.lower, choices=FORMATS, help="By default that of the output's ending.")
    parser.add_argument("--piece_seconds", type=float, default=usual.length, help="Longer audio is heard in pieces.")
    parser.add_argument("--overlap_seconds", type=float, default=usual.overlap, help="What neighbouring pieces share.")
    parser.add_argument("--batch_seconds", type=float, default=usual.per_batch, help="The padded audio in a batch.")
    if command == "align":
        parser.add_argument(
            "--text", help="The transcript of one file; by default a .lab, .txt or .phn file beside it."
        )
    return parser


def _recordings(options: argparse.Namespace, aligns: bool) -> list[Recording]:
    text = options.text if aligns else None
    recordings = find_recordings(options.audio, needs_text=aligns and text is None)
    if text is not None and len(recordings) > 1:
        raise ValueError(f"--text is the transcript of one recording, but there are {len(recordings)}.")
    return recordings if text is None else [recordings[0]._replace(text=text)]


def _results(
    recognizer: Recognizer, recordings: list[Recording], sizes: Pieces, aligns: bool, failed: list[Recording]
) -> Iterator[Timed]:
    tier = "phones" if recognizer.model.alphabet.units == "symbols" else "words"
    takes_phones = bool(recognizer.model.require_spec().get("phone_set"))
    seconds = 0.0
    with tqdm(total=len(recordings), unit="recording", leave=False, mininterval=1, miniters=0) as progress:

        def watched(stretches: Iterator[Stretch]) -> Iterator[Stretch]:
            nonlocal seconds
            for stretch in stretches:
                seconds = float(stretch.edges[-1])
                progress.set_postfix_str(f"at {seconds:,.0f} s", refresh=False)
                progress.update(0)
                yield stretch

        for recording, stretches in hear(recognizer, recordings, sizes):
            try:
                tokens = (
                    align(recognizer, watched(stretches), transcript_of(recording, takes_phones=takes_phones))
                    if aligns
                    else recognize(recognizer, watched(stretches))
                )
            except (OSError, ValueError) as error:
                failed.append(recording)
                log.error("Leaving out %s: %s", recording.place, error)
            else:
                yield Timed(recording, seconds, tier, tokens)
            progress.update()


def _file_name(name: str) -> str:
    """An id as a relative path that cannot lead out of its folder. Different ids keep different paths."""
    return re.sub(r"""[\x00-\x1f%\\:*?"<>|]|^/|/(?=/|$)|(?<![^/])\.""", lambda found: f"%{ord(found[0]):02X}", name)
