"""Error rates of whole corpora, and their confidence intervals."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from batchwell.models.metrics.counting import CountingMetric

Tokens = Sequence[Hashable]

_RESAMPLES, _BLOCK = 4000, 100


def count_errors(hypotheses: Sequence[Tokens], references: Sequence[Tokens]) -> Tensor:
    """Each utterance's edit distance and reference length, int64 `[B, 2]`."""
    from rapidfuzz.distance import Levenshtein

    pairs = zip(hypotheses, references, strict=True)
    counts = [(Levenshtein.distance(said, truth), len(truth)) for said, truth in pairs]
    return torch.tensor(counts, dtype=torch.int64).view(-1, 2)


class ErrorRate(CountingMetric):
    """All substitutions, deletions and insertions over all reference tokens, as a fraction.

    Strings give the character error rate, spaces included, and lists of words the word error rate. Its state is whole
    numbers, so any split over batches and ranks gives the very same value.
    """

    higher_is_better = False
    counts: list[Tensor] | Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.add_state("counts", [], dist_reduce_fx="cat")

    def update(self, hypotheses: Sequence[Tokens], references: Sequence[Tokens]) -> None:
        """Adds utterances."""
        assert isinstance(self.counts, list)
        self.counts.append(self.terms(count_errors(hypotheses, references)).to(self.device))

    def terms(self, counts: Tensor) -> Tensor:
        """What each utterance adds to the rate's numerator and denominator, given its errors and its length."""
        return counts

    def compute(self) -> Tensor:
        errors, length = self._counts().sum(0)
        return torch.div(errors.double(), length).float()

    def interval(self) -> tuple[float, float]:
        """The 95% percentile bootstrap interval over utterances (Bisani and Ney 2004). Every rank must call this."""
        with self.sync_context():
            # As kinds of utterance with their frequencies, which depend on no order and are few.
            kinds, frequencies = np.unique(self._counts().numpy(force=True), axis=0, return_counts=True)
        if not kinds[:, 1].any():
            return math.nan, math.nan
        size, rng = frequencies.sum(), np.random.RandomState(0)  # the one generator that is promised never to change
        draws = (rng.multinomial(size, frequencies / size, _BLOCK) @ kinds for _ in range(_RESAMPLES // _BLOCK))
        errors, lengths = np.concatenate(list(draws)).T
        low, high = np.quantile(errors / np.maximum(lengths, 1), [0.025, 0.975])
        return float(low), float(high)

    def _counts(self) -> Tensor:
        return dim_zero_cat(self.counts) if len(self.counts) else torch.zeros(1, 2, dtype=torch.int64)
