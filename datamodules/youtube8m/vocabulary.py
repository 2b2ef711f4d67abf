"""YouTube-8M's `vocabulary.csv`, whose rows are not in the order of their classes."""

import csv
from pathlib import Path

from batchwell.datamodules.formats.text import open_file


def read_vocabulary(path: Path, num_classes: int) -> list[str]:
    """Each class's name, placed by the `Index` column. A class that has none is called `class N`."""
    with open_file(path, "rt", encoding="utf-8-sig", newline="") as file:
        lines = file.readlines()
        # A spreadsheet may have saved it with semicolons or tabs. No column's name holds any of the three.
        delimiter = max(",;\t", key=next((line for line in lines if line.strip()), "").count)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
        except csv.Error as error:
            raise ValueError(f"{path}, line {reader.line_num} is not CSV: {error}.") from error
    header = [cell.lower() for cell in rows[0][1]] if rows else []
    if "index" not in header or "name" not in header:
        raise ValueError(
            f"{path} starts with {str(rows[0][1] if rows else 'nothing')[:100]}; "
            "expected a header with the columns Index and Name."
        )
    if len(rows) == 1:
        raise ValueError(f"{path} has a header but names no class. Use the dataset's vocabulary.csv.")
    names: dict[int, str] = {}
    for line, row in rows[1:]:
        cells = dict(zip(header, row, strict=False))
        index = cells.get("index", "")
        if any(row[len(header) :]):
            raise ValueError(f"{path}, line {line} has more cells than the header. Quote text that holds a comma.")
        if not (index.isdecimal() and len(index) < 10 and int(index) < num_classes):
            raise ValueError(
                f"{path}, line {line}: the Index {index[:40]!r} is no class from 0 to {num_classes - 1}. "
                "Check that the vocabulary and num_classes belong to one release."
            )
        if int(index) in names:
            raise ValueError(f"{path}, line {line}: the Index {index} comes twice. Keep one of the rows.")
        names[int(index)] = cells.get("name", "")
    return [names.get(number) or f"class {number}" for number in range(num_classes)]
