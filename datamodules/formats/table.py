"""CSV and TSV tables with a header, as programs and spreadsheets save them."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from fsspec.utils import infer_compression

from batchwell.datamodules.formats.text import read_raw_lines

_QUOTED_CELL = re.compile(r'"([^"]*(?:""[^"]*)*)"')


def is_table(path: Path) -> bool:
    """Whether a file's name is a table's, packed or not."""
    return Path(path.stem if infer_compression(path.name) else path.name).suffix.lower() in (".csv", ".tsv")


def read_table(path: Path, *, unquoted_column: str | None = None) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row that is not blank, by the header's names in snake case, with the number of its first line.

    Commas, semicolons or tabs separate the cells. Between tabs, a quotation mark never joins cells or lines.

    Args:
        path: The file.
        unquoted_column: A column that marks a TSV file in which quotation marks around a cell are part of its text.
    """
    lines = read_raw_lines(path)
    first, header = next(((number, line) for number, line in enumerate(lines, 1) if line.strip()), (0, ""))
    delimiter = max(",;\t", key=header.count)
    rows = (
        _tab_rows(chain([header], lines), keeps_quotes=unquoted_column in [*map(_column_name, header.split("\t"))])
        if delimiter == "\t"
        else csv.reader(chain([header], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    )
    number, names = first, list[str]()
    try:
        for count, row in enumerate(rows, 1):
            cells = [cell.strip() for cell in row]
            if not names:
                names = [*map(_column_name, cells)]
                if repeated := [name for name in names if name and names.count(name) > 1]:
                    raise ValueError(f"{path} has two columns named {repeated[0]!r}. Rename or remove one.")
            elif any(cells):
                if any(cells[len(names) :]):
                    raise ValueError(
                        f"{path}, line {number} has {len(cells)} cells, but the header has {len(names)}. "
                        f"The header comes first, with no title above it, and a cell that holds {delimiter!r} needs "
                        "quotation marks, in a CSV file."
                    )
                yield number, dict(zip(names, cells, strict=False))
            number = first + getattr(rows, "line_num", count)
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {number} is not valid CSV ({error}). Check that its quotation marks come in pairs."
        ) from error


def _column_name(cell: str) -> str:
    return "_".join(cell.lower().replace("-", " ").split())


def _tab_rows(lines: Iterable[str], *, keeps_quotes: bool) -> Iterator[list[str]]:
    def unquote(cell: str) -> str:
        quoted = _QUOTED_CELL.fullmatch(cell.strip())
        # Doubled marks show that a program has quoted the cell, whatever wrote the table first.
        return quoted[1].replace('""', '"') if quoted and ('""' in quoted[1] or not keeps_quotes) else cell

    return ([unquote(cell) if '"' in cell else cell for cell in line.split("\t")] for line in lines)
