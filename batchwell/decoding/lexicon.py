"""The words that a character model may say."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

from batchwell.datamodules.formats.text import read_lines
from batchwell.models.speech.decoder import Alphabet
from batchwell.spelling import normalize_text

log = logging.getLogger(__name__)

_VARIANT = re.compile(r"(?<=.)\(\d+\)$")  # as in CMU's dictionaries, where A(2) is another way to say A


def read_lexicon(path: Path) -> list[str]:
    """The first word of each line. Any pronunciation or spelling after it is not needed."""
    lines = (line for _, line in read_lines(path) if not line.startswith(";;;"))
    return list(dict.fromkeys(_VARIANT.sub("", line.split()[0]) for line in lines))


def spell_words(words: Iterable[str], alphabet: Alphabet, source: Path) -> dict[str, list[int]]:
    """The labels of each word that the model's characters can spell, after its text normalisation."""
    numbers = {symbol: number for number, symbol in enumerate(alphabet.symbols)}
    texts = {word: normalize_text(word, alphabet.text_normalization) for word in words}
    spelled = {
        word: [numbers[each] for each in text] for word, text in texts.items() if text and {*text} <= numbers.keys()
    }
    if not spelled:
        raise ValueError(
            f"The model's characters, {''.join(alphabet.symbols)!r:.200}, spell none of the words of {source}. "
            "Check their case."
        )
    if others := [word for word in texts if word not in spelled]:
        log.warning(
            "The model cannot spell %d of the %d words of %s, such as %r.", len(others), len(texts), source, others[0]
        )
    return spelled
