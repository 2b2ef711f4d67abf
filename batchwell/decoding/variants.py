"""A language model in which one token of the search stands for several words, such as The, THE and the."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from batchwell.errors.extras import import_extra

# The ways to write the tokens so far, by their last words: the inner model's state, and the share of the probability.
_Readings = dict[tuple[int, ...], tuple[Any, float]]


def summed_over_variants(model: Any, order: int, variants: Sequence[Sequence[int]]) -> Any:
    """Gives a sequence of tokens the total probability of all the ways to write it.

    Args:
        model: A flashlight language model.
        order: The length of its longest n-grams. Readings that end in the same `order - 1` words are merged.
        variants: For each token, the numbers of its words in that model.
    """
    library = import_extra("flashlight.lib.text.decoder", "decode")

    class Summed(library.LM):  # type: ignore[misc,name-defined]
        def start(self, start_with_nothing: bool) -> Any:
            state = library.LMState()
            self.readings: dict[Any, _Readings] = {state: {(): (model.start(start_with_nothing), 1.0)}}
            self.scores: dict[Any, float] = {}
            return state

        def score(self, state: Any, token: int) -> tuple[Any, float]:
            if (child := state.child(token)) not in self.scores:  # the search asks again at each frame
                self.readings[child], self.scores[child] = _extend(model, self.readings[state], variants[token], order)
            return child, self.scores[child]

        def finish(self, state: Any) -> tuple[Any, float]:
            ends = [(share, model.finish(inner)[1]) for inner, share in self.readings[state].values()]
            return state.child(-1), _log10(sum(share * 10**score for share, score in ends))

    return Summed()


def _extend(model: Any, readings: _Readings, words: Sequence[int], order: int) -> tuple[_Readings, float]:
    """The readings after one more token, and its probability as a logarithm to base 10."""
    states, masses = {}, defaultdict[tuple[int, ...], float](float)
    for history, (state, share) in readings.items():
        for word in words:
            last = (word, *history)[: order - 1]
            states[last], score = model.score(state, word)
            masses[last] += share * 10**score
    total = sum(masses.values())
    return {last: (states[last], mass / (total or 1)) for last, mass in masses.items()}, _log10(total)


def _log10(probability: float) -> float:
    return math.log10(max(probability, 1e-300))  # an ARPA file may give a word a probability of 0
