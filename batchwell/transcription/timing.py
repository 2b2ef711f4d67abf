"""The tokens of a recording with their times, as recognised or as given."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from batchwell.batch.containers import Ragged
from batchwell.batch.offsets import array_offsets
from batchwell.datamodules.speech.phone_sets import PHONES, fold
from batchwell.decoding.forced_alignment import Token, force_align, timed_tokens
from batchwell.models.speech.acoustic import AcousticModel
from batchwell.spelling import normalize_text, split_symbols
from batchwell.transcription.pieces import Stretch
from batchwell.transcription.recognizer import Recognizer


def recognize(recognizer: Recognizer, stretches: Iterable[Stretch]) -> list[Token]:
    """The tokens that the model's decoder finds. A long recording is decoded from pause to pause."""
    tokens = []
    for stretch in _between_pauses(recognizer, stretches):
        (labels,) = recognizer.model.decode(Ragged.from_list([torch.from_numpy(stretch.scores)]))
        tokens += _time_tokens(recognizer, stretch, labels)
    return tokens


def align(recognizer: Recognizer, stretches: Iterable[Stretch], text: str) -> list[Token]:
    """Where each word or phone of a transcript is said."""
    labels = labels_of(recognizer.model, text)
    return _time_tokens(recognizer, Stretch.join(list(stretches)), labels)


def labels_of(model: AcousticModel, text: str) -> list[int]:
    """A transcript's labels, after the model's text normalisation or its folding of TIMIT's phones."""
    _, units, rule = model.alphabet
    symbols = split_symbols(normalize_text(text, rule), units)
    if phone_set := model.require_spec().get("phone_set"):
        symbols = [folded for each in symbols if (folded := fold(each, phone_set) if each in PHONES else each)]
    numbers = {symbol: number for number, symbol in enumerate(model.phones)}
    if unknown := sorted({*symbols} - numbers.keys()):
        raise ValueError(
            f"The transcript has {', '.join(map(repr, unknown)):.200}, which the model cannot say. Write it in the "
            f"model's {units}: {' '.join(model.phones):.200}"
        )
    return [numbers[symbol] for symbol in symbols]


def _time_tokens(recognizer: Recognizer, stretch: Stretch, labels: list[int]) -> list[Token]:
    spikes = stretch.edges[force_align(stretch.scores, labels, recognizer.blank)]
    return timed_tokens(labels, spikes, (stretch.edges[0], stretch.edges[-1]), recognizer.model.alphabet)


def _between_pauses(recognizer: Recognizer, stretches: Iterable[Stretch]) -> Iterator[Stretch]:
    previous = None
    for stretch in stretches:
        if previous is not None:
            pause = _last_pause(recognizer, previous)
            yield previous.cut(0, pause)
            stretch = Stretch.join([previous.cut(pause), stretch])
        previous = stretch
    if previous is not None:
        yield previous


def _last_pause(recognizer: Recognizer, stretch: Stretch) -> int:
    """A frame in the second half that lies between two words or phones of the best path, in the longest gap."""
    path, model = stretch.scores.argmax(1), recognizer.model
    if recognizer.blank is None:  # where the last phone starts
        return int(np.flatnonzero(np.diff(path, prepend=-1)).max(initial=0)) or len(path)
    space = model.phones.index(" ") if " " in model.phones else -1
    half, is_sound = len(path) // 2, ~np.isin(path, [space, recognizer.blank])
    bounds = np.concatenate([[half], half + np.flatnonzero(is_sound[half:]), [len(path)]])  # gaps lie between these
    has_space = np.diff(array_offsets(path == space)[bounds]) > 0
    best = np.lexsort([np.diff(bounds), has_space])[-1]  # the longest gap with a space, else the longest
    return int(bounds[best] + bounds[best + 1] + 1) // 2
