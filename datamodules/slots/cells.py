"""From a table's columns and cells to slots and their values."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from batchwell.datamodules.formats.delimited import column_name
from batchwell.transforms.slot import Slot

ID = "id"

_SPACE_BETWEEN_VALUES = re.compile(r"(?<=[\w.\]])\s+(?=[-\w.\[])")
_DECIMAL_COMMA = re.compile(r"\d,\d")


def match_columns(slots: Collection[str], columns: Iterable[Any]) -> dict[Any, str]:
    """The slot, or `id`, that each column stands for. Names match whatever their case and their spaces."""
    columns = list(columns)
    loosely = {column_name(str(column)): column for column in reversed(columns)}
    found = {name: name if name in columns else loosely.get(column_name(name)) for name in (ID, *slots)}
    return {column: name for name, column in found.items() if column is not None}


def from_cell(slot: Slot | None, cell: Any) -> Any:
    """The numbers that a table's cell of text stands for: one, several between spaces, or lists in brackets."""
    if slot is None or slot.kind in ("text", "category"):
        return cell
    is_single = not slot.levels and (slot.kind == "index" or (slot.kind == "dense" and not slot.item_shape))
    if not isinstance(cell, str):
        is_vector_of_one = slot.item_shape == (1,) and not is_single and not slot.levels
        return [cell] if is_vector_of_one and isinstance(cell, int | float) else cell
    text = cell.strip()
    if is_single and not text:
        return None
    with suppress(ValueError, RecursionError):
        if text.startswith("["):
            return json.loads(_SPACE_BETWEEN_VALUES.sub(",", text.replace("(", "[").replace(")", "]")))
        if slot.kind == "dense" and _DECIMAL_COMMA.search(text):
            return f"{cell[:12]} (a decimal comma?)"  # for the slot's check to refuse
        numbers = [*map(float, text.replace(",", " ").split())]
        return numbers[0] if is_single and len(numbers) == 1 else numbers
    return cell  # likewise


def frame_rows(frame: Any, slots: Mapping[str, Slot]) -> list[dict[str, Any]]:
    """A pandas table's rows by position, whatever its index."""
    columns = {}
    for column, name in match_columns(slots, frame.columns).items():
        if (series := frame[column]).ndim > 1:
            raise ValueError(f"The DataFrame has two columns named {column!r}. Rename or remove one.")
        cells = zip(series.tolist(), series.isna().tolist(), strict=True)
        keeps_nan = name in slots and slots[name].kind == "dense" and series.dtype.kind == "f"
        columns[name] = [None if is_na and not keeps_nan else from_cell(slots.get(name), cell) for cell, is_na in cells]
    if not columns.keys() & slots.keys():
        raise ValueError(
            f"The DataFrame has the columns {list(frame.columns)[:20]}, and none of the slots {list(slots)}."
        )
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
