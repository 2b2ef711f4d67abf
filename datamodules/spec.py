"""A datamodule's `spec`: what `describe` says, completed with what the core knows."""

from typing import Any

from batchwell.datamodules.loaders import make_pipeline
from batchwell.datamodules.loading.fields import describe_fields
from batchwell.datamodules.options import TRANSFORM_OPTIONS
from batchwell.datamodules.statistics import Resolved
from batchwell.errors.hooks import hook_result
from batchwell.saving.plain import to_plain
from batchwell.scores.published import overridden_members
from batchwell.transforms.compose import step_name
from batchwell.transforms.effects import step_departures

_HARMLESS_OVERRIDES = {"draw", "plot", "prepare_split", "resume_settings", "teardown"}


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
    name, protocol = type(datamodule).__name__, described.get("protocol", {"dataset": type(datamodule).__name__})
    if not isinstance(protocol, dict):
        raise TypeError(f"The protocol in describe() must be a dict, not {protocol!r}.")
    if not isinstance(common := protocol.get("departures", []), list | tuple):
        raise TypeError(f"The departures in describe() must be a list of sentences, not {common!r}.")
    if not common and (overrides := sorted({*overridden_members(datamodule)} - _HARMLESS_OVERRIDES)):
        common = [f"batchwell cannot vouch for the data of {name}, which has its own {', '.join(overrides)}."]

    of_steps = step_departures([*datamodule.transforms, *datamodule.device_transforms], datamodule.scored_fields)
    by_split = {}
    for split in datamodule.datasets:
        by_split[split] = [*common, *described.get("split_departures", {}).get(split, ())]
        if datamodule.is_altered(split):
            by_split[split].append(f"The {split} dataset was changed after setup.")
        if split != "train":
            by_split[split] += of_steps
    departures = list(dict.fromkeys([*(each for sentences in by_split.values() for each in sentences), *of_steps]))

    protocol = {**protocol, "departures": departures, "benchmark": not departures}
    if datamodule.train_subset is not None:
        protocol["train_subset"] = datamodule.train_subset
    for option in TRANSFORM_OPTIONS:
        if steps := getattr(datamodule, option):
            protocol[option] = [step_name(step) for step in steps]
    return {"protocol": protocol, "split_departures": by_split}
