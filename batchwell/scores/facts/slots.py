"""The rule for the examples that a user describes by slots."""

from dataclasses import dataclass

from batchwell.scores.facts.data import DataFacts


@dataclass(frozen=True)
class SlotFacts(DataFacts):
    """No fact makes such examples a benchmark."""

    def departures(self) -> list[str]:
        return ["These are the user's own examples, not a published benchmark."]
