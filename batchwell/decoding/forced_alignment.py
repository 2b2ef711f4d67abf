"""Placing known labels on a recogniser's frames, and turning those places into times."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwell.models.speech.decoder import Alphabet

MAX_LATTICE = 1 << 29  # frames times states; each takes a byte
SILENCES = frozenset({" ", "sil", "h#", "pau"})
REACH_S = 0.06


class Token(NamedTuple):
    """A word or a phone, with its times in seconds."""

    text: str
    start: float
    end: float


def force_align(log_probabilities: NDArray[np.floating], labels: Sequence[int], blank: int | None) -> NDArray[np.int64]:
    """The first frame of each label and the frame after its last, `[L, 2]`, on the likeliest path that spells them.

    Args:
        log_probabilities: Of each class at each frame, `[T, classes]`.
        labels: What is said.
        blank: CTC's blank, or None for a model that labels every frame.
    """
    spoken, num_frames = np.asarray(labels, np.int64), len(log_probabilities)
    if not len(spoken):
        return np.zeros((0, 2), np.int64)
    repeats = spoken[1:] == spoken[:-1]
    if (needed := len(spoken) + (0 if blank is None else int(repeats.sum()))) > num_frames:
        raise ValueError(f"The transcript needs {needed:,} frames, but the audio gives {num_frames:,}.")
    stride = 1 if blank is None else 2  # with a blank before, between and after the labels
    states = np.full(stride * len(spoken) + stride - 1, blank or 0)
    states[stride - 1 :: stride] = spoken
    if num_frames * len(states) > MAX_LATTICE:
        raise ValueError(
            f"{num_frames:,} frames and {len(spoken):,} symbols are too many to align at once. Cut them into segments."
        )
    skip_cost = np.full(len(states), -np.inf)
    if blank is not None:
        skip_cost[3::2] = np.where(repeats, -np.inf, 0)
    scores, moves = np.full(len(states) + 2, -np.inf), np.zeros((num_frames, len(states)), np.int8)
    finite = np.nan_to_num(log_probabilities, nan=-1e30, neginf=-1e30)
    scores[2 : 2 + stride] = finite[0, states[:stride]]
    for frame in range(1, num_frames):
        stay, step, skip = scores[2:], scores[1:-1], scores[:-2] + skip_cost
        best = np.maximum(stay, step)
        moves[frame] = np.where(skip > best, 2, step > stay)
        scores[2:] = np.maximum(best, skip) + finite[frame, states]
    state, path = len(states) - stride + int(scores[-stride:].argmax()), np.empty(num_frames, np.int64)
    for frame in reversed(range(num_frames)):
        path[frame], state = state, state - int(moves[frame, state])
    own = np.arange(stride - 1, len(states), stride)
    return np.stack([np.searchsorted(path, own, side) for side in ("left", "right")], axis=1)


def timed_tokens(
    labels: Sequence[int], spikes: NDArray[np.float64], span: tuple[float, float], alphabet: Alphabet
) -> list[Token]:
    """Widens each label's spike, given as `[L, 2]` seconds within `span`, to an interval. Characters become words.

    Neighbours meet halfway between their spikes, but a sound reaches at most `REACH_S` beyond its own. A symbol for
    silence takes all that the sounds beside it leave.
    """
    symbols = [alphabet.symbols[label] for label in labels]
    halfway = np.concatenate([[span[0]], (spikes[:-1, 1] + spikes[1:, 0]) / 2, [span[1]]])
    starts, ends = np.maximum(halfway[:-1], spikes[:, 0] - REACH_S), np.minimum(halfway[1:], spikes[:, 1] + REACH_S)
    silences = SILENCES if alphabet.units == "symbols" else {" "}  # among words, "sil" and "pau" are spoken
    for row in (row for row, symbol in enumerate(symbols) if symbol in silences):
        starts[row] = ends[row - 1] if row else span[0]
        ends[row] = starts[row + 1] if row + 1 < len(symbols) else span[1]
    tokens = list(map(Token, symbols, starts.tolist(), ends.tolist()))
    if alphabet.units != "characters":
        return tokens
    words = (list(run) for is_space, run in groupby(tokens, lambda token: token.text == " ") if not is_space)
    return [Token("".join(each.text for each in word), word[0].start, word[-1].end) for word in words]
