"""How text becomes the symbols of a speech model, and back."""

import re
import sys
import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import Literal

Units = Literal["symbols", "characters", "words"]
TextNormalization = Literal["verbatim", "basic"]

_OUTER_APOSTROPHE = re.compile(r"(?<!\w)'|'(?!\w)")


def normalize_text(text: str, rule: TextNormalization) -> str:
    """Composes accents (NFC) and leaves one space between words.

    `basic` also lowers the case and turns punctuation into spaces, except an apostrophe within a word.
    """
    text = unicodedata.normalize("NFC", text)
    if rule == "basic":
        text = _OUTER_APOSTROPHE.sub(" ", text.lower().translate(_punctuation()))
    return " ".join(text.split())


def split_symbols(text: str, units: Units) -> list[str]:
    """The symbols of normalised text. Among characters, the space is one."""
    return list(text) if units == "characters" else text.split()


def join_symbols(symbols: Iterable[str], units: Units) -> str:
    """The text of some symbols, with one space between words."""
    return " ".join("".join(symbols).split() if units == "characters" else symbols)


@cache
def _punctuation() -> dict[int, str]:
    marks = (code for code in range(sys.maxunicode) if unicodedata.category(chr(code)).startswith("P"))
    return dict.fromkeys(marks, " ") | dict.fromkeys(map(ord, "'\N{RIGHT SINGLE QUOTATION MARK}"), "'")
