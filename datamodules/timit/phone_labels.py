"""Reads TIMIT's `.PHN` files: a line for each phone, with its first sample, its end and its name."""

import re
from pathlib import Path

from batchwell.datamodules.formats.text import read_lines
from batchwell.datamodules.speech.phone_sets import PHONES
from batchwell.datamodules.speech.recording import Alignment

_KNOWN_PHONES = frozenset(PHONES)
_LINE = re.compile(r"([0-9]{1,12})\s+([0-9]{1,12})\s+(\S+)")


def read_phone_labels(path: Path) -> tuple[list[str], Alignment]:
    """The checked phones of an utterance, in lower case, and when each sounds."""
    phones, starts, end = [], [0], 0
    for number, line in read_lines(path):
        if not (match := _LINE.fullmatch(line)):
            raise ValueError(f"{path}, line {number}: expected 'START END PHONE', in samples, but got {line[:80]!r}.")
        start, end, phone = int(match[1]), int(match[2]), match[3].lower()
        if phone not in _KNOWN_PHONES:
            raise ValueError(
                f"{path}, line {number}: {match[3][:80]!r} is not one of TIMIT's {len(PHONES)} phones. Correct it, "
                "or use SpeechDataModule for a corpus with symbols of its own."
            )
        if not starts[-1] <= start <= end:
            raise ValueError(f"{path}, line {number}: the times run backwards in {line[:80]!r}. Correct them.")
        phones.append(phone)
        starts.append(start)
    if not phones:
        raise ValueError(f"{path} holds no phones. Copy it again.")
    return phones, Alignment(starts[1:], end)
