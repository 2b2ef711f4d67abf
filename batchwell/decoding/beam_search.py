"""CTC beam search with an n-gram model and a lexicon, on flashlight-text and KenLM."""

import hashlib
import logging
import math
import tempfile
from collections import defaultdict
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.decoding.lexicon import read_lexicon, spell_words
from batchwell.decoding.ngrams import UNKNOWN, copy_for_kenlm
from batchwell.decoding.variants import summed_over_variants
from batchwell.errors.arguments import whole_number
from batchwell.errors.extras import import_extra
from batchwell.models.speech.decoder import Alphabet, Decoder
from batchwell.spelling import normalize_text

log = logging.getLogger(__name__)

SPACE, _OTHER_SPACE = "|", "<space>"  # the space, among the tokens of a language model of characters
_BEAM_WIDTH_NATS = 40.0
_IMPOSSIBLE = -1e4


class BeamSearch(Decoder):
    """Finds the labels with the best log P(labels | audio) + lm_weight * log P(tokens) + insertion_bonus * tokens.

    The tokens are the lexicon's words, if there is one, and else the model's symbols. It needs the `decode` extra.

    Args:
        language_model: An ARPA file. If a character model gets one of words, those are its lexicon by default.
        lexicon: For a character model, a file whose lines start with the words that it may say.
        lm_weight: The weight of the language model's natural logarithm. `batchwell tune` chooses it.
        insertion_bonus: Added for each token, in nats. `batchwell tune` chooses it too.
        beam_size: The hypotheses kept after each frame.
        beam_symbols: The likeliest symbols of each frame, the blank among them, that are tried.
        tuned_on: Set by `batchwell tune`: the model's `steps`, and the digests of the `splits` that it drew on.
    """

    def __init__(
        self,
        language_model: str | Path | None = None,
        lexicon: str | Path | None = None,
        *,
        lm_weight: float = 0.5,
        insertion_bonus: float = 0.0,
        beam_size: int = 50,
        beam_symbols: int = 16,
        tuned_on: dict[str, Any] | None = None,
    ) -> None:
        self.language_model, self.lexicon = (
            None if each is None else Path(each).expanduser() for each in (language_model, lexicon)
        )
        if not (0 <= lm_weight < math.inf and math.isfinite(insertion_bonus)):
            raise ValueError(
                f"lm_weight must be from 0 and insertion_bonus finite, but got {lm_weight} and {insertion_bonus}."
            )
        self.lm_weight, self.insertion_bonus = float(lm_weight), float(insertion_bonus)
        self.beam_size, self.beam_symbols = (
            whole_number("beam_size", beam_size),
            whole_number("beam_symbols", beam_symbols),
        )
        self.tuned_on = tuned_on
        self._space: _SearchSpace | None = None

    @property
    def protocol(self) -> dict[str, Any]:
        names = ("lm_weight", "insertion_bonus", "beam_size", "beam_symbols", "tuned_on")
        return {**self._files, **{name: getattr(self, name) for name in names}}

    def __call__(self, log_probabilities: NDArray[np.float32], alphabet: Alphabet) -> list[int]:
        if self._space is None or self._space.alphabet != alphabet:
            self._space = _SearchSpace(alphabet, self.language_model, self.lexicon)
        if log_probabilities.ndim != 2 or log_probabilities.shape[1] != len(alphabet.symbols) + 1:
            raise ValueError(
                f"Expected scores [T, {len(alphabet.symbols) + 1}], but got {list(log_probabilities.shape)}."
            )
        scores = np.nan_to_num(log_probabilities, nan=_IMPOSSIBLE).clip(min=_IMPOSSIBLE).astype(np.float32, order="C")
        return (self._find_words if self._space.trie else self._find_symbols)(scores, self._space)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_space": None}  # compiled objects do not pickle

    @cached_property
    def _files(self) -> dict[str, str | None]:
        return {name: (path := getattr(self, name)) and _identity(path) for name in ("language_model", "lexicon")}

    def _options(self, scores: NDArray[np.float32]) -> dict[str, Any]:
        return {
            "beam_size": self.beam_size,
            "beam_size_token": min(self.beam_symbols, scores.shape[1]),
            "beam_threshold": _BEAM_WIDTH_NATS,
            "sil_score": 0.0,
            "log_add": True,  # a labelling's probability is the sum over its paths
            "criterion_type": _library().CriterionType.CTC,
        }

    def _find_words(self, scores: NDArray[np.float32], space: "_SearchSpace") -> list[int]:
        # Each spelling ends in a space, so one more frame says the last. A model without any gets one.
        blank = scores.shape[1] - 1
        scores = np.pad(scores, ((0, 1), (0, 1)), constant_values=_IMPOSSIBLE)
        scores[-1, space.separator] = 0
        library, weight = _library(), self.lm_weight * math.log(10)
        options = library.LexiconDecoderOptions(
            **self._options(scores), lm_weight=weight, word_score=self.insertion_bonus, unk_score=-math.inf
        )
        search = library.LexiconDecoder(
            options, space.trie, space.model, space.separator, blank, len(space.spellings), [], False
        )
        words = [word for word in _best(search, scores).words if word >= 0]
        return [label for word in words for label in space.spellings[word]][:-1]

    def _find_symbols(self, scores: NDArray[np.float32], space: "_SearchSpace") -> list[int]:
        library, blank = _library(), scores.shape[1] - 1
        model, weight = space.model, self.lm_weight * math.log(10)
        if self.insertion_bonus:
            model, weight = _with_bonus(model, weight, self.insertion_bonus), 1.0
        options = library.LexiconFreeDecoderOptions(**self._options(scores), lm_weight=weight)
        search = library.LexiconFreeDecoder(options, model, blank, blank, [])
        return [label for label, _ in groupby(_best(search, scores).tokens) if label != blank]


class _SearchSpace:
    """The language model and, for words, the tree of their spellings."""

    def __init__(self, alphabet: Alphabet, language_model: Path | None, lexicon: Path | None) -> None:
        if lexicon and alphabet.units != "characters":
            raise ValueError(f"A lexicon spells words in characters, but this model's units are {alphabet.units}.")
        self.alphabet, self.trie, library = alphabet, None, _library()
        self.separator = alphabet.symbols.index(" ") if " " in alphabet.symbols else len(alphabet.symbols) + 1
        with tempfile.TemporaryDirectory() as folder:
            strict = Path(folder, "model.arpa")
            order, known = copy_for_kenlm(language_model, strict) if language_model else (0, [])
            words = read_lexicon(lexicon) if lexicon else None
            if (
                words is None
                and alphabet.units == "characters"
                and any(len(each) > 1 and each[0] != "<" for each in known)
            ):
                words = known
            if words is None:
                space = _OTHER_SPACE if _OTHER_SPACE in known else SPACE
                tokens = [space if symbol == " " else symbol for symbol in alphabet.symbols]
            else:
                spelled = spell_words(words, alphabet, lexicon or language_model or Path())
                distinct = {tuple(labels): word for word, labels in reversed(spelled.items())}
                self.spellings, tokens = [[*labels, self.separator] for labels in distinct], list(distinct.values())
            self.model = (
                _load_kenlm(strict, language_model, order, self._variants_in(known, tokens))
                if language_model
                else library.ZeroLM()
            )
        if words is not None:
            self.trie, start = library.Trie(len(alphabet.symbols) + 2, self.separator), self.model.start(False)
            for number, labels in enumerate(self.spellings):
                self.trie.insert(labels, number, self.model.score(start, number)[1])
            self.trie.smear(library.SmearingMode.MAX)

    def _variants_in(self, known: list[str], tokens: list[str]) -> list[list[str]]:
        """For each token, all the words of a language model that the text's normalisation turns into it."""

        def normal_form(word: str) -> str:
            return normalize_text(word, self.alphabet.text_normalization) or word  # a lone apostrophe is no comma

        written = defaultdict(list)
        for word in known:
            written[normal_form(word)].append(word)
        if len(absent := [each for each in tokens if normal_form(each) not in written]) == len(tokens):
            raise ValueError(
                f"The language model has none of the tokens to be scored, such as {absent[0]!r}; its own are such as "
                f"{known[:3]}. Check its units and its case."
            )
        if absent:
            log.warning(
                "The language model lacks %d of %d tokens, such as %r. They score as %s.",
                len(absent),
                len(tokens),
                absent[0],
                UNKNOWN,
            )
        return [written.get(normal_form(each), [each]) for each in tokens]


def _library(module: str = "decoder") -> Any:
    return import_extra(f"flashlight.lib.text.{module}", "decode")


def _load_kenlm(strict: Path, source: Path, order: int, variants: list[list[str]]) -> Any:
    dictionary = _library("dictionary").Dictionary()
    for word in dict.fromkeys(word for words in variants for word in words):
        dictionary.add_entry(word)
    try:
        model = _library("decoder.kenlm").KenLM(str(strict), dictionary)
    except RuntimeError as error:
        raise ValueError(f"KenLM cannot read {source}: {str(error).splitlines()[-1]}") from None
    numbers = [[dictionary.get_index(word) for word in words] for words in variants]
    is_one_to_one = all(each == [token] for token, each in enumerate(numbers))
    return model if is_one_to_one else summed_over_variants(model, order, numbers)  # which runs in Python


def _with_bonus(model: Any, weight: float, bonus: float) -> Any:
    """Without a lexicon the library has no insertion bonus, so the language model adds it."""

    class WithBonus(_library().LM):  # type: ignore[misc]
        def start(self, start_with_nothing: bool) -> Any:
            return model.start(start_with_nothing)

        def score(self, state: Any, token: int) -> tuple[Any, float]:
            state, score = model.score(state, token)
            return state, weight * score + bonus

        def finish(self, state: Any) -> tuple[Any, float]:
            state, score = model.finish(state)
            return state, weight * score

    return WithBonus()


def _best(search: Any, scores: NDArray[np.float32]) -> Any:
    return max(search.decode(scores.ctypes.data, *scores.shape), key=lambda result: result.score)


def _identity(path: Path) -> str:
    with path.open("rb") as file:
        return f"{path.name} ({hashlib.file_digest(file, 'sha256').hexdigest()[:12]})"
