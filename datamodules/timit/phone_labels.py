"""Reads TIMIT's `.PHN` files: a line for each phone, with its first sample, its end and its name."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from batchwell.datamodules.formats.text import read_lines

_LINE = re.compile(r"([0-9]{1,12})\s+([0-9]{1,12})\s+(\S+)")


class PhoneLabels(NamedTuple):
    """The phones of an utterance, the sample at which each starts, and the sample at which the last ends."""

    phones: list[str]
    starts: list[int]
    end: int


def read_phone_labels(path: Path, known: Collection[str]) -> PhoneLabels:
    """Reads and checks a file whose phones, in any case, are all among `known`."""
    phones, starts, end = [], [0], 0
    for number, line in read_lines(path):
        if not (match := _LINE.fullmatch(line)):
            raise ValueError(f"{path}, line {number}: expected 'START END PHONE', in samples, but got {line[:80]!r}.")
        start, end, phone = int(match[1]), int(match[2]), match[3].lower()
        if phone not in known:
            raise ValueError(
                f"{path}, line {number}: {match[3][:80]!r} is not one of TIMIT's {len(known)} phones. Correct it, "
                "or use SpeechDataModule for a corpus with symbols of its own."
            )
        if not starts[-1] <= start <= end:
            raise ValueError(f"{path}, line {number}: the times run backwards in {line[:80]!r}. Correct them.")
        phones.append(phone)
        starts.append(start)
    if not phones:
        raise ValueError(f"{path} holds no phones. Copy it again.")
    return PhoneLabels(phones, starts[1:], end)
