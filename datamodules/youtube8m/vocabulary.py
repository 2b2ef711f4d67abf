"""Tables of classes: YouTube-8M's `vocabulary.csv`, whose rows are not in order, and AudioSet's list."""

from pathlib import Path

from batchwell.datamodules.formats.delimited import read_table

_NAME_COLUMNS = ("name", "display_name")


def read_vocabulary(path: Path, num_classes: int) -> list[str]:
    """Each class's name, placed by the `Index` column. A class that has none is called `class N`."""
    names = read_classes(path, num_classes, needs_names=True)
    return [names.get(number) or f"class {number}" for number in range(num_classes)]


def read_classes(path: Path, num_classes: int, *, needs_names: bool) -> dict[int, str]:
    """The classes that a table lists, with any names."""
    names: dict[int, str] = {}
    for line, row in read_table(path):
        if not names and ("index" not in row or (needs_names and row.keys().isdisjoint(_NAME_COLUMNS))):
            raise ValueError(
                f"{path} has the columns {str(list(row))[:100]}; expected a header with the columns Index and Name."
            )
        index = row.get("index", "")
        if not (index.isdecimal() and len(index) < 10 and int(index) < num_classes):
            raise ValueError(
                f"{path}, line {line}: the Index {index[:40]!r} is no class from 0 to {num_classes - 1}. "
                "Check that the vocabulary and num_classes belong to one release."
            )
        if int(index) in names:
            raise ValueError(f"{path}, line {line}: the Index {index} comes twice. Keep one of the rows.")
        names[int(index)] = next((row[column] for column in _NAME_COLUMNS if column in row), "")
    if not names:
        raise ValueError(f"{path} names no class. Use the dataset's own file.")
    return names
