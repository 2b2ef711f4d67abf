"""A datamodule's `spec`: what `describe` says, completed with what the core knows."""

from typing import Any

from batchwell.datamodules.loaders import make_pipeline
from batchwell.datamodules.loading.fields import describe_fields
from batchwell.datamodules.options import TRANSFORM_OPTIONS
from batchwell.datamodules.statistics import Resolved
from batchwell.errors.hooks import hook_result
from batchwell.errors.overrides import overridden_members
from batchwell.saving.plain import to_plain
from batchwell.scores.departures import datamodule_departures
from batchwell.scores.facts.run import DataModuleFacts
from batchwell.transforms.compose import step_name
from batchwell.transforms.effects import transform_facts


def make_spec(datamodule: Any, statistics: Resolved) -> dict[str, Any]:
    """The data of the open splits, in plain values."""
    described = to_plain(hook_result(datamodule, "describe", dict, datamodule.describe()), "describe()")
    statistics.add_to(described)
    split, dataset = next(iter(datamodule.datasets.items()))
    fields = describe_fields(dataset, make_pipeline(datamodule, split))
    return {
        "fields": fields,
        "splits": datamodule.split_sizes,
        **described,
        **_complete_protocol(datamodule, described),
    }


def _complete_protocol(datamodule: Any, described: dict[str, Any]) -> dict[str, Any]:
    """The entries `protocol` and `split_departures` of a `spec`. The first lists the departures of all open splits."""
    name = type(datamodule).__name__
    protocol = described.get("protocol", {"dataset": name})
    if not isinstance(protocol, dict):
        raise TypeError(f"The protocol in describe() must be a dict, not {protocol!r}.")
    if not isinstance(stated := protocol.get("departures", []), list | tuple):
        raise TypeError(f"The departures in describe() must be a list of sentences, not {stated!r}.")
    facts = DataModuleFacts(
        name,
        splits={split: described.get("split_departures", {}).get(split, ()) for split in datamodule.datasets},
        stated=stated,
        overrides=overridden_members(datamodule),
        altered_splits=[split for split in datamodule.datasets if datamodule.is_altered(split)],
        transforms=transform_facts([*datamodule.transforms, *datamodule.device_transforms]),
        scored_fields=datamodule.scored_fields,
    )
    departures, by_split = datamodule_departures(facts)
    protocol = {**protocol, "departures": departures, "benchmark": not departures}
    if datamodule.train_subset is not None:
        protocol["train_subset"] = datamodule.train_subset
    for option in TRANSFORM_OPTIONS:
        if steps := getattr(datamodule, option):
            protocol[option] = [step_name(step) for step in steps]
    return {"protocol": protocol, "split_departures": by_split}
