"""The examples in a JSON Lines file or a table, whose columns are matched to the slots."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from batchwell.datamodules.formats.delimited import column_name, is_table, read_table
from batchwell.datamodules.formats.text import parse_json_line, read_lines
from batchwell.errors.extras import import_extra
from batchwell.transforms.slot import Slot

ID = "id"
EXAMPLES_PER_PIECE = 512
BYTES_PER_PIECE = 1 << 20  # as Python's objects they take about ten times as much

_PARQUET = (".parquet", ".pq")
_SPREADSHEETS = (".xlsx", ".xls", ".ods")
_SPACE_BETWEEN_VALUES = re.compile(r"(?<=[\w.\]])\s+(?=[-\w.\[])")
_DECIMAL_COMMA = re.compile(r"\d,\d")


class Piece(NamedTuple):
    """Some examples, and the line or row of each."""

    numbers: list[int]
    samples: list[Any]


def examples_per_piece(num_bytes: int, num_examples: int = 1) -> int:
    """How many examples make a piece, if `num_examples` of them take `num_bytes`."""
    return min(max(BYTES_PER_PIECE * num_examples // max(num_bytes, 1), 1), EXAMPLES_PER_PIECE)


def place_in(path: Path) -> str:
    """How an error names an example of this file, before its number."""
    return f"{path}, {'row' if path.suffix.lower() in _PARQUET else 'line'}"


def read_pieces(path: Path, slots: Mapping[str, Slot]) -> Iterator[Piece]:
    """Yields a file's examples, in pieces of a bounded number and size."""
    if path.suffix.lower() in _SPREADSHEETS:
        raise ValueError(f"{path} is a workbook. Save its sheet as CSV, in UTF-8.")
    if path.suffix.lower() in _PARQUET:
        yield from _parquet_pieces(path, slots)
        return
    lines = ((number, parse_json_line(path, number, line), len(line)) for number, line in read_lines(path))
    piece, size = Piece([], []), 0
    for number, sample, num_bytes in _table_rows(path, slots) if is_table(path) else lines:
        piece.numbers.append(number)
        piece.samples.append(sample)
        if (size := size + num_bytes) >= BYTES_PER_PIECE or len(piece.numbers) == EXAMPLES_PER_PIECE:
            yield piece
            piece, size = Piece([], []), 0
    if piece.numbers:
        yield piece


def frame_rows(frame: Any, slots: Mapping[str, Slot]) -> list[dict[str, Any]]:
    """A pandas table's rows by position, whatever its index."""
    columns = {}
    for column, name in _match_columns(slots, frame.columns).items():
        if (series := frame[column]).ndim > 1:
            raise ValueError(f"The DataFrame has two columns named {column!r}. Rename or remove one.")
        slot, cells = slots.get(name), zip(series.tolist(), series.isna().tolist(), strict=True)
        keeps_nan = slot is not None and slot.kind == "dense" and series.dtype.kind == "f"
        columns[name] = [None if is_na and not keeps_nan else _from_cell(slot, cell) for cell, is_na in cells]
    if not columns.keys() & slots.keys():
        raise ValueError(
            f"The DataFrame has the columns {list(frame.columns)[:20]}, and none of the slots {list(slots)}."
        )
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _table_rows(path: Path, slots: Mapping[str, Slot]) -> Iterator[tuple[int, dict[str, Any], int]]:
    names = {name: column_name(name) for name in (ID, *slots)}
    for number, row in read_table(path, needed={*names.values()}):
        cells = {name: row[column] for name, column in names.items() if column in row}
        if not cells.keys() & slots.keys():
            raise ValueError(_no_column(path, slots, row))
        sample = {name: _from_cell(slots.get(name), cell) for name, cell in cells.items()}
        if not cells.keys() >= slots.keys():  # the error about the missing slot then lists all the columns
            sample = dict.fromkeys(row) | sample
        yield number, sample, sum(map(len, cells.values()))


def _parquet_pieces(path: Path, slots: Mapping[str, Slot]) -> Iterator[Piece]:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(path, buffer_size=BYTES_PER_PIECE, pre_buffer=False) as file:
            columns, done = _match_columns(slots, file.schema_arrow.names), 0
            if not slots.keys() & columns.values():
                raise ValueError(_no_column(path, slots, file.schema_arrow.names))
            for group in range(file.num_row_groups):
                rows_per_piece = _rows_per_piece(file.metadata.row_group(group))
                for batch in file.iter_batches(rows_per_piece, [group], list(columns)):
                    samples = [
                        {name: _from_cell(slots.get(name), row[column]) for column, name in columns.items()}
                        for row in batch.to_pylist()
                    ]
                    yield Piece(list(range(done + 1, done + len(samples) + 1)), samples)
                    done += len(samples)
    except (arrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is damaged, or is no Parquet file ({error}).") from error


def _rows_per_piece(row_group: Any) -> int:
    columns = map(row_group.column, range(row_group.num_columns))
    # A dictionary may have shrunk the stored size far below that of the values.
    num_bytes = sum(column.total_uncompressed_size + 8 * column.num_values for column in columns)
    return examples_per_piece(num_bytes, row_group.num_rows)


def _match_columns(slots: Collection[str], columns: Iterable[Any]) -> dict[Any, str]:
    """The slot, or `id`, that each column stands for. Names match whatever their case and their spaces."""
    columns = list(columns)
    loosely = {column_name(str(column)): column for column in reversed(columns)}
    found = {name: name if name in columns else loosely.get(column_name(name)) for name in (ID, *slots)}
    return {column: name for name, column in found.items() if column is not None}


def _from_cell(slot: Slot | None, cell: Any) -> Any:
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


def _no_column(path: Path, slots: Collection[str], columns: Iterable[str]) -> str:
    return (
        f"{path} has the columns {str(list(columns))[:200]}, and none is one of the slots {list(slots)}. "
        "A table starts with a header that names its columns."
    )
