"""The phone error rate, by the conventions of several toolkits."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from batchwell.errors.arguments import one_of
from batchwell.models.metrics.error_rate import ErrorRate

Scoring = Literal["kaldi", "speechbrain", "qcnn"]
SILENCE = "sil"
_FIXED_POINT = 1 << 32


class PhoneErrorRate(ErrorRate):
    """Substitutions, deletions and insertions for each reference phone, as a fraction.

    Args:
        phones: The symbol of each label.
        scored_as: The symbol that each label is scored as, or None to drop it. By default nothing is folded.
        scoring: ``kaldi`` divides all errors by all reference phones, and counts silences and repeats.
            ``speechbrain`` first collapses each run of ``sil``. ``qcnn``, the convention of the quaternion CNN's code,
            keeps the phones that folding drops, collapses all repeats and averages the utterances' own rates.
    """

    reference_phones: Tensor

    def __init__(
        self,
        phones: Sequence[str],
        scored_as: Sequence[str | None] | None = None,
        scoring: Scoring = "kaldi",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.scoring = one_of("scoring", scoring, get_args(Scoring))
        pairs = zip(phones, phones if scored_as is None else scored_as, strict=True)
        self.scored_as = [folded or (phone if scoring == "qcnn" else None) for phone, folded in pairs]
        self._add_counters(reference_phones=())

    def tokens(self, labels: Sequence[int | str]) -> list[str]:
        """The symbols that are scored for one utterance. A symbol that has no label is given as text."""
        symbols = [symbol for each in labels if (symbol := each if isinstance(each, str) else self.scored_as[each])]
        if self.scoring == "kaldi":
            return symbols
        tokens: list[str] = []
        for symbol, run in groupby(symbols):
            tokens += [symbol] if self.scoring == "qcnn" or symbol == SILENCE else run
        return tokens

    def update(self, hypotheses: Sequence[Any], references: Sequence[Any]) -> None:
        """Adds utterances, each a list of labels."""
        super().update([*map(self.tokens, hypotheses)], [*map(self.tokens, references)])

    def terms(self, counts: Tensor) -> Tensor:
        errors, lengths = counts.T
        self.reference_phones += int(lengths.sum())
        if self.scoring != "qcnn":
            return counts
        rates = errors * _FIXED_POINT // lengths.clamp(min=1)
        return torch.stack([rates, torch.full_like(rates, _FIXED_POINT)], 1)
