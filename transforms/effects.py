"""Which fields a transform may change, as far as batchwell knows."""

from collections.abc import Collection, Sequence

from batchwell.transforms.alignment import FrameLabels, UniformAlignment
from batchwell.transforms.boundaries import AddBoundaries, StripBoundaries
from batchwell.transforms.compose import Compose, Transform, describe_step
from batchwell.transforms.layout import SortByLength
from batchwell.transforms.multi_hot import MultiHot
from batchwell.transforms.pad import Pad


def step_departures(steps: Sequence[Transform], scored_fields: Collection[str]) -> list[str]:
    """One sentence for each step that may change one of the fields that are scored."""
    departures = []
    for step in steps:
        if type(step) is Compose:
            departures += step_departures(step.transforms, scored_fields)
        elif not type(step).__module__.startswith("batchwell."):
            departures.append(
                f"batchwell cannot tell whether the transform {describe_step(step)} alters what is scored."
            )
        elif not _changed_fields(step).isdisjoint(scored_fields):
            departures.append(f"The transform {describe_step(step)} may alter what is scored.")
    return departures if scored_fields else []


def _changed_fields(step: Transform) -> set[str]:
    if isinstance(step, MultiHot | Pad | SortByLength):  # another layout of the same values
        return set()
    if isinstance(step, AddBoundaries | StripBoundaries):
        return {step.labels, "alignment", "frame_labels"}
    if isinstance(step, FrameLabels | UniformAlignment):
        return {"alignment", "frame_labels"}
    options = vars(step)  # the others name the fields that they act on
    return {options.get("field", ""), *options.get("fields", ()), *options.get("along", ()), *options.get("axes", ())}
