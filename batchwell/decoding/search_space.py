"""What a beam search moves through: a language model over a model's tokens, and the spellings of its words."""

import logging
import re
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from batchwell.datamodules.formats.text import read_lines
from batchwell.decoding.arpa import UNKNOWN, copy_for_kenlm
from batchwell.decoding.variants import summed_over_variants
from batchwell.errors.extras import import_extra
from batchwell.models.speech.decoder import Alphabet
from batchwell.spelling import normalize_text

log = logging.getLogger(__name__)

SPACE, _OTHER_SPACE = "|", "<space>"  # the space, among the tokens of a language model of characters
_VARIANT = re.compile(r"(?<=.)\(\d+\)$")  # as in CMU's dictionaries, where A(2) is another way to say A


class SearchSpace:
    """The language model and, for words, the tree of their spellings.

    Attributes:
        model: The language model, as flashlight takes it.
        separator: The label that ends each word. It is a new one if the alphabet has no space.
        spellings: The labels of each word. There are none if the tokens are the alphabet's symbols.
        trie: The tree of those spellings, if there are any.
    """

    def __init__(self, alphabet: Alphabet, language_model: Path | None, lexicon: Path | None) -> None:
        if lexicon and alphabet.units != "characters":
            raise ValueError(f"A lexicon spells words in characters, but this model's units are {alphabet.units}.")
        self.alphabet, self.model = alphabet, flashlight().ZeroLM()
        self.separator = alphabet.symbols.index(" ") if " " in alphabet.symbols else len(alphabet.symbols) + 1
        self.spellings: list[list[int]] = []
        if language_model:
            with tempfile.TemporaryDirectory() as folder:
                strict = Path(folder, "model.arpa")
                with strict.open("w", encoding="utf-8") as file:
                    order, known = copy_for_kenlm(language_model, file)
                tokens = self._choose_tokens(lexicon, language_model, known)
                self.model = _load_kenlm(strict, language_model, order, _find_variants(tokens, known, alphabet))
        elif lexicon:
            self._add_words(read_lexicon(lexicon), lexicon)
        self.trie = self._make_trie() if self.spellings else None

    def _choose_tokens(self, lexicon: Path | None, language_model: Path, known: list[str]) -> list[str]:
        """The lexicon's words; else the language model's, if characters must spell them; else the symbols."""
        if lexicon:
            return self._add_words(read_lexicon(lexicon), lexicon)
        if self.alphabet.units == "characters" and any(len(each) > 1 and each[0] != "<" for each in known):
            return self._add_words(known, language_model)
        space = _OTHER_SPACE if _OTHER_SPACE in known else SPACE
        return [space if symbol == " " else symbol for symbol in self.alphabet.symbols]

    def _add_words(self, words: list[str], source: Path) -> list[str]:
        """Keeps each distinct spelling that the alphabet can make, and returns the first word that has it."""
        numbers = {symbol: number for number, symbol in enumerate(self.alphabet.symbols)}
        texts = {word: normalize_text(word, self.alphabet.text_normalization) for word in words}
        spelled = {word: text for word, text in texts.items() if text and set(text) <= numbers.keys()}
        if not spelled:
            raise ValueError(
                f"The model's characters, {''.join(self.alphabet.symbols)!r:.200}, spell none of the words of "
                f"{source}. Check their case."
            )
        if others := [word for word in texts if word not in spelled]:
            message = "The model cannot spell %d of the %d words of %s, such as %r."
            log.warning(message, len(others), len(texts), source, others[0])
        distinct = {text: word for word, text in reversed(spelled.items())}
        self.spellings = [[*(numbers[each] for each in text), self.separator] for text in distinct]
        return list(distinct.values())

    def _make_trie(self) -> Any:
        library, start = flashlight(), self.model.start(False)
        trie = library.Trie(len(self.alphabet.symbols) + 2, self.separator)
        for number, labels in enumerate(self.spellings):
            _, score = self.model.score(start, number)
            trie.insert(labels, number, score)
        trie.smear(library.SmearingMode.MAX)
        return trie


def flashlight(module: str = "decoder") -> Any:
    """A module of flashlight-text."""
    return import_extra(f"flashlight.lib.text.{module}", "decode")


def _find_variants(tokens: list[str], known: list[str], alphabet: Alphabet) -> list[list[str]]:
    """For each token, all the words of a language model that the text's normalisation turns into it."""

    def normal_form(word: str) -> str:
        return normalize_text(word, alphabet.text_normalization) or word  # a lone apostrophe is no comma

    written = defaultdict(list)
    for word in known:
        written[normal_form(word)].append(word)
    absent = [each for each in tokens if normal_form(each) not in written]
    if len(absent) == len(tokens):
        raise ValueError(
            f"The language model has none of the tokens to be scored, such as {absent[0]!r}; its own are such as "
            f"{known[:3]}. Check its units and its case."
        )
    if absent:
        message = "The language model lacks %d of %d tokens, such as %r. They score as %s."
        log.warning(message, len(absent), len(tokens), absent[0], UNKNOWN)
    return [written.get(normal_form(each), [each]) for each in tokens]


def _load_kenlm(strict: Path, source: Path, order: int, variants: list[list[str]]) -> Any:
    dictionary = flashlight("dictionary").Dictionary()
    for word in dict.fromkeys(word for words in variants for word in words):
        dictionary.add_entry(word)
    try:
        model = flashlight("decoder.kenlm").KenLM(str(strict), dictionary)
    except RuntimeError as error:
        raise ValueError(f"KenLM cannot read {source}: {str(error).splitlines()[-1]}") from None
    numbers = [[dictionary.get_index(word) for word in words] for words in variants]
    is_one_to_one = all(each == [token] for token, each in enumerate(numbers))
    return model if is_one_to_one else summed_over_variants(model, order, numbers)  # which runs in Python


def read_lexicon(path: Path) -> list[str]:
    """The first word of each line. Any pronunciation or spelling after it is not needed."""
    lines = (line for _, line in read_lines(path) if not line.startswith(";;;"))
    return list(dict.fromkeys(_VARIANT.sub("", line.split()[0]) for line in lines))
