"""The collate function: from samples to a checked batch."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from batchwell.batch import Batch
from batchwell.transforms.columns import join_column
from batchwell.transforms.compose import Compose, Transform
from batchwell.transforms.slot import Slot, Slots, parse_slots


class Collate:
    """A ``collate_fn`` that checks every value and pads nothing.

    A sample is a tuple with one field a slot, in order, or a dict with at least the slots' names. Its values may be
    lists, NumPy arrays, tensors or SciPy sparse rows.

    Args:
        slots: The fields of a sample, by name.
        transforms: Steps to run on each batch, such as ``Pad``.
    """

    def __init__(self, slots: Slots, transforms: Sequence[Transform] | None = None) -> None:
        self.slots = parse_slots(slots)
        self.transforms = Compose(transforms) if transforms else None

    def __call__(self, samples: Sequence[Any]) -> Any:
        batch = collate_samples(self.slots, samples)
        return batch if self.transforms is None else self.transforms(batch)


def collate_samples(
    slots: Mapping[str, Slot], samples: Sequence[Any], place: Callable[[int], str] = "Sample {}".format
) -> Batch:
    """Joins samples into a batch. ``place`` names the sample at a position, for errors."""
    if not len(samples):
        raise ValueError("Cannot collate an empty batch: there must be at least one sample.")
    batch = {}
    for (name, slot), column in zip(slots.items(), _columns(list(slots), samples, place), strict=True):
        try:
            batch[name] = join_column(slot, column)
        except ValueError:
            # The checks run on whole columns, so only now is it worth finding out whose value it was.
            for position, value in enumerate(column):
                try:
                    join_column(slot, [value])
                except ValueError as error:
                    raise ValueError(f"{place(position)}, slot {name!r}: {error}") from None
            raise
    return batch


def _columns(names: list[str], samples: Sequence[Any], place: Callable[[int], str]) -> list[Sequence[Any]]:
    types = set(map(type, samples))
    try:
        if types <= {tuple, list} and set(map(len, samples)) == {len(names)}:
            return [list(map(itemgetter(position), samples)) for position in range(len(names))]
        if types == {dict}:
            return [list(map(itemgetter(name), samples)) for name in names]
    except KeyError:
        pass
    rows = [_fields(names, sample, position, place) for position, sample in enumerate(samples)]
    return list(zip(*rows, strict=True))


def _fields(names: list[str], sample: Any, position: int, place: Callable[[int], str]) -> Sequence[Any]:
    if isinstance(sample, Mapping):
        for name in names:
            if name not in sample:
                raise ValueError(f"{place(position)}, slot {name!r}: the field is missing; there are {list(sample)}.")
        return [sample[name] for name in names]
    if not isinstance(sample, tuple | list):
        raise TypeError(f"{place(position)}: expected a tuple or a dict of {names}, got {reprlib.repr(sample)}.")
    if len(sample) < len(names):
        raise ValueError(
            f"{place(position)}, slot {names[len(sample)]!r}: the field is missing from {reprlib.repr(sample)}."
        )
    if len(sample) > len(names):
        raise ValueError(
            f"{place(position)}: the slots {names} leave {reprlib.repr(sample[len(names)])} over. "
            "Declare a slot for every field, or use dicts, whose other fields are ignored."
        )
    return sample
