"""Choosing a beam search's weights on held-out speech."""

from collections.abc import Callable
from functools import cache

_FIRST_WEIGHTS = (0.25, 0.5, 1.0, 2.0)
_STEPS = ((0.5, 2.0), (0.25, 1.0))  # of the weight and of the bonus, coarse and then fine
_MAX_WEIGHT, _MAX_BONUS = 5.0, 10.0


def best_weights(error_rate: Callable[[float, float], float], *, has_language_model: bool) -> tuple[float, float]:
    """The language model's weight and the insertion bonus, by a pattern search that moves only for a lower rate."""
    rate = cache(lambda point: error_rate(*point))
    weights = _FIRST_WEIGHTS if has_language_model else (0.0,)
    best = min([(weight, 0.0) for weight in weights], key=rate)
    # A greater weight costs each token more, so the best bonus rises with it.
    moves = [(0, 1), (1, 0), (1, 1)] if has_language_model else [(0, 1)]
    for weight_step, bonus_step in _STEPS:
        while True:
            around = (
                (best[0] + sign * along * weight_step, best[1] + sign * across * bonus_step)
                for along, across in moves
                for sign in (1, -1)
            )
            allowed = [point for point in around if 0 <= point[0] <= _MAX_WEIGHT and abs(point[1]) <= _MAX_BONUS]
            if (found := min([best, *allowed], key=rate)) == best:
                break
            best = found
    return best
