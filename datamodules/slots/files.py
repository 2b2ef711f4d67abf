"""The examples in a JSON Lines file or a table, a piece at a time."""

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
        return (
            [cell]
            if slot.item_shape == (1,) and not (is_single or slot.levels) and isinstance(cell, int | float)
            else cell
        )
    text = cell.strip()
    if is_single and not text:
        return None
    with suppress(ValueError, RecursionError):
        if text.startswith("["):
            return json.loads(_SPACE_BETWEEN_VALUES.sub(",", text.replace("(", "[").replace(")", "]")))
        if slot.kind != "dense" or not _DECIMAL_COMMA.search(text):
            numbers = [*map(float, text.replace(",", " ").split())]
            return numbers[0] if is_single and len(numbers) == 1 else numbers
    is_ambiguous = slot.kind == "dense" and _DECIMAL_COMMA.search(text) and not text.startswith("[")
    return f"{cell[:12]} (a decimal comma?)" if is_ambiguous else cell  # for the slot's check to refuse


def _table_rows(path: Path, slots: Mapping[str, Slot]) -> Iterator[tuple[int, dict[str, Any], int]]:
    names = {name: column_name(name) for name in (ID, *slots)}
    for number, row in read_table(path, needed={*names.values()}):
        cells = {name: row[column] for name, column in names.items() if column in row}
        if not cells.keys() & slots.keys():
            raise ValueError(_no_column(path, slots, row))
        sample = {name: from_cell(slots.get(name), cell) for name, cell in cells.items()}
        # A slot that is missing is then named beside all the columns.
        yield (
            number,
            sample if cells.keys() >= slots.keys() else dict.fromkeys(row) | sample,
            sum(map(len, cells.values())),
        )


def _parquet_pieces(path: Path, slots: Mapping[str, Slot]) -> Iterator[Piece]:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(path, buffer_size=BYTES_PER_PIECE, pre_buffer=False) as file:
            columns, done = match_columns(slots, file.schema_arrow.names), 0
            if not slots.keys() & columns.values():
                raise ValueError(_no_column(path, slots, file.schema_arrow.names))
            for group in range(file.num_row_groups):
                parts = map(file.metadata.row_group(group).column, range(file.metadata.num_columns))
                # A dictionary may have shrunk the stored size far below that of the values.
                size = sum(part.total_uncompressed_size + 8 * part.num_values for part in parts)
                rows = BYTES_PER_PIECE * file.metadata.row_group(group).num_rows // max(size, 1)
                for batch in file.iter_batches(min(max(rows, 1), EXAMPLES_PER_PIECE), [group], list(columns)):
                    samples = [
                        {name: from_cell(slots.get(name), row[column]) for column, name in columns.items()}
                        for row in batch.to_pylist()
                    ]
                    yield Piece(list(range(done + 1, done + len(samples) + 1)), samples)
                    done += len(samples)
    except (arrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is damaged, or is no Parquet file ({error}).") from error


def _no_column(path: Path, slots: Collection[str], columns: Iterable[str]) -> str:
    return (
        f"{path} has the columns {str(list(columns))[:200]}, and none is one of the slots {list(slots)}. "
        "A table starts with a header that names its columns."
    )
