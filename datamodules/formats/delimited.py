"""CSV and TSV tables with a header, as programs and spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from itertools import chain
from pathlib import Path

from fsspec.utils import infer_compression

from batchwell.datamodules.formats.text import read_raw_lines
from batchwell.datamodules.storage.files import MAX_LINE_CHARACTERS

_QUOTED_CELL = re.compile(r'"([^"]*(?:""[^"]*)*)"')
_QUOTED_TAB = re.compile(r'(?:^|\t)"[^"\t]*\t[^"\t]*"(?:\t|$)')


def is_table(path: Path) -> bool:
    """Whether a file's name is a table's, packed or not."""
    return _suffix(path) in (".csv", ".tsv")


def column_name(name: str) -> str:
    """A name as `read_table` gives it: in lower case, with underscores for spaces and hyphens."""
    return "_".join(name.lower().replace("-", " ").split())


def read_table(
    path: Path, *, unquoted_column: str | None = None, needed: Container[str] | None = None
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row that is not blank, by the header's names in snake case, with the number of its first line.

    Commas, semicolons or tabs separate the cells. Between tabs, a quotation mark never joins cells or lines.

    Args:
        path: The file.
        unquoted_column: A column that marks a TSV file in which quotation marks around a cell are part of its text.
        needed: The columns that matter, if not all do. The others may share a name.
    """
    lines = read_raw_lines(path)
    first, header = next(((number, line) for number, line in enumerate(lines, 1) if line.strip()), (0, ""))
    delimiter = max("\t,;" if _suffix(path) == ".tsv" else ",;\t", key=_QUOTED_CELL.sub("", header).count)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    rows = (
        _tab_rows(chain([header], lines), keeps_quotes=unquoted_column in [*map(column_name, header.split("\t"))])
        if delimiter == "\t"
        else csv.reader(chain([header], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    )
    number, names = first, list[str]()
    try:
        for count, row in enumerate(rows, 1):
            cells = [cell.strip() for cell in row]
            if not names:
                names = [*map(column_name, cells)]
                counts = Counter(name for name in names if name and (needed is None or name in needed))
                if repeated := [name for name, times in counts.items() if times > 1]:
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


def _suffix(path: Path) -> str:
    return Path(path.stem if infer_compression(path.name) else path.name).suffix.lower()


def _tab_rows(lines: Iterable[str], *, keeps_quotes: bool) -> Iterator[list[str]]:
    def unquote(cell: str) -> str:
        quoted = _QUOTED_CELL.fullmatch(cell.strip())
        # Doubled marks show that a program has quoted the cell, whatever wrote the table first.
        return quoted[1].replace('""', '"') if quoted and ('""' in quoted[1] or not keeps_quotes) else cell

    width, is_open = 0, False
    for line in lines:
        cells = line.split("\t")
        width, was_open = width or len(cells), is_open
        is_open = not keeps_quotes and cells[-1].startswith('"') and cells[-1].count('"') % 2 == 1
        if (is_open or was_open) and (len(cells) < width or width == 1) and line.strip():
            raise csv.Error("a quoted cell seems to span lines, which a TSV file cannot hold; save the table as CSV")
        if not keeps_quotes and _QUOTED_TAB.search(line):
            raise csv.Error("a quoted cell seems to hold a tab, which a TSV file cannot; save the table as CSV")
        is_open |= was_open and not line.strip()
        yield [unquote(cell) if '"' in cell else cell for cell in cells]
