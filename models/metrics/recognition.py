"""The error rates that suit a recogniser's units."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from batchwell.models.metrics.error_rate import ErrorRate
from batchwell.models.metrics.phone_error_rate import PhoneErrorRate, Scoring
from batchwell.models.speech.decoder import Alphabet
from batchwell.spelling import join_symbols

Labels = Sequence[Sequence[Any]]  # of each utterance; a symbol that has no label stands among them as text


class RecognitionRates(nn.Module):
    """`per` for phones, or `wer` and `cer` for characters and words.

    Attributes:
        rates: The metrics by name, the main one first.
    """

    def __init__(self, alphabet: Alphabet, scored_as: Sequence[str | None] | None, scoring: Scoring) -> None:
        super().__init__()
        self.alphabet = alphabet
        self.rates: dict[str, ErrorRate]
        if alphabet.units == "symbols":
            self.rates = {"per": PhoneErrorRate(alphabet.symbols, scored_as, scoring)}
        else:
            self.rates = {"wer": ErrorRate(), "cer": ErrorRate()}
        for name, rate in self.rates.items():
            self.add_module(name, rate)

    def update(self, hypotheses: Labels, references: Labels) -> None:
        """Adds utterances."""
        if "per" in self.rates:
            self.rates["per"].update(hypotheses, references)
        else:
            self.rates["wer"].update(self.tokens(hypotheses), self.tokens(references))
            self.rates["cer"].update(self.texts(hypotheses), self.texts(references))

    def texts(self, sequences: Labels) -> list[str]:
        """The text of each utterance."""
        symbols, units, _ = self.alphabet
        spelled = ([each if isinstance(each, str) else symbols[each] for each in labels] for labels in sequences)
        return [join_symbols(each, units) for each in spelled]

    def tokens(self, sequences: Labels) -> list[list[str]]:
        """The words or phones that the main rate counts."""
        if isinstance(rate := self.rates.get("per"), PhoneErrorRate):
            return [rate.tokens(labels) for labels in sequences]
        return [text.split() for text in self.texts(sequences)]
