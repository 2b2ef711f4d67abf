"""What a datamodule states about its data. Each benchmark's rules are a subclass, in plain values and pure methods."""

from dataclasses import dataclass
from typing import Any

NOT_PUBLISHED = "This is not a published benchmark."


@dataclass(frozen=True)
class DataFacts:
    """The facts about data that is no published benchmark."""

    def departures(self) -> list[str]:
        """One sentence for each way in which all splits differ from the benchmark's data."""
        return [NOT_PUBLISHED]

    def split_departures(self) -> dict[str, list[str]]:
        """For each open split, the ways in which it alone does."""
        return {}

    def described(self, **protocol: Any) -> dict[str, Any]:
        """The part of `describe` that concerns scores, given the `dataset`'s name and what else decides one."""
        return {"protocol": {**protocol, "departures": self.departures()}, "split_departures": self.split_departures()}


class SlotFacts(DataFacts):
    """The facts about examples that a user describes by slots."""

    def departures(self) -> list[str]:
        return ["These are the user's own examples, not a published benchmark."]
