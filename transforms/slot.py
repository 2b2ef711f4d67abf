"""The declaration of one field of a sample."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Literal, TypeAlias, get_args

from batchwell.arguments import one_of

SlotKind = Literal["dense", "index", "sparse_binary", "sparse_float", "text"]


@dataclass(frozen=True)
class Slot:
    """What a field holds. In a batch, sequences become ``Ragged`` and sparse kinds ``Sparse``.

    Args:
        kind: What one item is. ``dense``: numbers, kept as float32. ``index``: a whole number below ``dim``.
            ``sparse_binary``: a list of columns. ``sparse_float``: a list of (column, value) pairs. ``text``: a string,
            such as an id, which passes through.
        dim: The width of a dense or sparse item, or the number of values that an index can take.
        levels: 0 for one item, 1 for a sequence of items, 2 for a sequence of sequences.
        shape: The shape of a dense item that is no vector: ``(3, 32, 32)`` for an image, ``()`` for a single number.
    """

    kind: SlotKind
    dim: int | None = None
    levels: int = 0
    shape: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        one_of("kind", self.kind, get_args(SlotKind))
        one_of("levels", self.levels, (0, 1, 2))
        if self.shape is not None and self.kind != "dense":
            raise ValueError(f"Only a dense slot has a shape, and this one is {self.kind}.")
        if self.kind == "text" and (self.dim is not None or self.levels):
            raise ValueError("A text slot holds one string, and takes neither dim nor levels.")
        if self.kind != "text" and self.dim is None and self.shape is None:
            raise ValueError(f"A slot of kind {self.kind} needs a dim{' or a shape' * (self.kind == 'dense')}.")
        # Stored as plain numbers, since a checkpoint refuses NumPy's.
        object.__setattr__(self, "levels", int(self.levels))
        if self.dim is not None:
            object.__setattr__(self, "dim", _size(self.dim))
        if self.shape is not None:
            object.__setattr__(self, "shape", tuple(map(_size, self.shape)))
            if self.dim not in (None, math.prod(self.shape)):
                raise ValueError(f"The shape {self.shape} does not hold dim={self.dim} numbers. Give only one of them.")

    @property
    def item_shape(self) -> tuple[int, ...]:
        """The shape of a dense item."""
        return (self.dim or 0,) if self.shape is None else self.shape


Slots: TypeAlias = Mapping[str, Slot | Mapping[str, Any]]


def parse_slots(slots: Slots) -> dict[str, Slot]:
    """Accepts each slot as a ``Slot``, or as the mapping of its arguments that YAML gives."""
    if not isinstance(slots, Mapping) or not slots:
        raise ValueError(f"slots must map names to slots, as in {{'label': Slot('index', 2)}}, got {slots!r}.")
    parsed = {}
    for name, slot in slots.items():
        try:
            parsed[name] = slot if isinstance(slot, Slot) else Slot(**slot)
        except ValueError as error:
            raise ValueError(f"Slot {name!r}: {error}") from None
        except TypeError:
            keys = ", ".join(field.name for field in fields(Slot))
            raise TypeError(
                f"Slot {name!r}: expected a Slot, or a mapping with keys of {keys}; got {slot!r}."
            ) from None
    return parsed


def _size(value: object) -> int:
    if not isinstance(value, Integral) or not 1 <= int(value) <= 2**53:  # beyond that, floats skip whole numbers
        raise ValueError(f"A size must be a whole number from 1 to 2**53, got {value!r}.")
    return int(value)
