"""Text files as people save them: any line ending, a byte-order mark, blank lines, stray spaces."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any

from batchwell.datamodules.storage.files import Files


def open_file(path: Path, mode: str = "rb", **text_options: str) -> AbstractContextManager[IO[Any]]:
    """`Files.open`, for a file that needs no storage options."""
    return Files().open(str(path), mode, **text_options)


def read_raw_lines(path: Path) -> Iterator[str]:
    """Yields every line as it is, but for its kind of line ending."""
    return Files().lines(str(path))


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields each line that is not blank, stripped, with its number from 1."""
    return ((number, text) for number, line in enumerate(read_raw_lines(path), start=1) if (text := line.strip()))


def read_json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields each value of a JSON Lines file, with its line number."""
    return ((number, parse_json_line(path, number, line)) for number, line in read_lines(path))


def parse_json_line(path: Path, number: int, line: str) -> Any:
    """The value on one line of a JSON Lines file."""
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise ValueError(
            f"{path}, line {number} is not valid JSON ({reason}). JSON Lines holds one whole value per line."
        ) from error
