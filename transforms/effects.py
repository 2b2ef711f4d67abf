"""Which fields a transform may change, as far as batchwell knows."""

from collections.abc import Sequence

from batchwell.errors.overrides import is_batchwells
from batchwell.scores.facts.run import TransformFacts
from batchwell.transforms.alignment import AddBoundaries, FrameLabels, StripBoundaries, UniformAlignment
from batchwell.transforms.compose import Compose, Transform, describe_step
from batchwell.transforms.layout import SortByLength
from batchwell.transforms.pad import Pad
from batchwell.transforms.video import MultiHot


def transform_facts(steps: Sequence[Transform]) -> list[TransformFacts]:
    """What is known of each step, with the steps of a `Compose` in its place."""
    facts = []
    for step in steps:
        if type(step) is Compose:
            facts += transform_facts(step.transforms)
        else:
            facts.append(TransformFacts(describe_step(step), _changed_fields(step)))
    return facts


def _changed_fields(step: Transform) -> set[str] | None:
    if not is_batchwells(type(step)):
        return None
    if isinstance(step, MultiHot | Pad | SortByLength):  # another layout of the same values
        return set()
    if isinstance(step, AddBoundaries | StripBoundaries):
        return {step.labels, "alignment", "frame_labels"}
    if isinstance(step, FrameLabels | UniformAlignment):
        return {"alignment", "frame_labels"}
    options = vars(step)  # the others name the fields that they act on
    return {options.get("field", ""), *options.get("fields", ()), *options.get("along", ()), *options.get("axes", ())}
