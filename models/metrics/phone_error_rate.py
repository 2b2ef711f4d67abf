"""The phone error rate, by the conventions of several toolkits."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal, get_args

from torch import Tensor

from batchwell.arguments import one_of
from batchwell.models.metrics.counting import CountingMetric

Scoring = Literal["kaldi", "speechbrain", "qcnn"]
SILENCE = "sil"
_FIXED_POINT = 1 << 32


class PhoneErrorRate(CountingMetric):
    """Substitutions, deletions and insertions for each reference phone, as a fraction.

    All its state is whole numbers, so any split over batches and ranks gives the very same value.

    Args:
        phones: The symbol of each label.
        scored_as: The symbol that each label is scored as, or None to drop it. By default nothing is folded.
        scoring: ``kaldi`` divides all errors by all reference phones, and counts silences and repeats.
            ``speechbrain`` first collapses each run of ``sil``. ``qcnn``, the convention of the quaternion CNN's code,
            keeps the phones that folding drops, collapses all repeats and averages the utterances' own rates.
    """

    higher_is_better = False
    errors: Tensor
    reference_phones: Tensor
    summed_rates: Tensor
    utterances: Tensor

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
        self._add_counters(errors=(), reference_phones=(), summed_rates=(), utterances=())

    def tokens(self, labels: Sequence[int]) -> list[str]:
        """The symbols that are scored for one utterance."""
        symbols = [symbol for label in labels if (symbol := self.scored_as[label])]
        if self.scoring == "kaldi":
            return symbols
        collapsed = self.scoring == "qcnn"
        return [kept for one, run in groupby(symbols) for kept in ([one] if collapsed or one == SILENCE else run)]

    def update(self, hypotheses: Sequence[Sequence[int]], references: Sequence[Sequence[int]]) -> None:
        """Adds utterances, each a list of labels."""
        from rapidfuzz.distance import Levenshtein

        pairs = [(self.tokens(said), self.tokens(truth)) for said, truth in zip(hypotheses, references, strict=True)]
        counts = [(Levenshtein.distance(said, truth), len(truth)) for said, truth in pairs]
        self.errors += sum(errors for errors, _ in counts)
        self.reference_phones += sum(length for _, length in counts)
        self.summed_rates += sum(errors * _FIXED_POINT // max(length, 1) for errors, length in counts)
        self.utterances += len(counts)

    def compute(self) -> Tensor:
        if self.scoring == "qcnn":
            return self.summed_rates / (self.utterances * _FIXED_POINT)
        return self.errors / self.reference_phones
