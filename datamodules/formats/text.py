"""Text files as people save them: any line ending, a byte-order mark, blank lines, stray spaces."""

import json
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fsspec.implementations.local import LocalFileSystem

MAX_LINE_CHARACTERS = 64 * 2**20

_DAMAGED = "{} is damaged, or not packed as its name says ({}). Replace it."


@contextmanager
def open_file(path: Path, mode: str = "rb", **text_options: str) -> Iterator[IO[Any]]:
    """Opens a local file, unpacking it by its extension. Errors of unpacking and decoding name the file."""
    try:
        # Unlike fsspec.open, this takes brackets in a name literally.
        opened = LocalFileSystem().open(str(path), mode, compression="infer", **text_options)
    except zipfile.BadZipFile as error:
        raise ValueError(_DAMAGED.format(path, error)) from error
    with opened as file:
        try:
            yield file
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text ({error.reason}). Save it again as UTF-8.") from error
        except (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, OSError) as error:
            raise ValueError(_DAMAGED.format(path, error)) from error


def read_raw_lines(path: Path) -> Iterator[str]:
    """Yields every line as it is, but for its kind of line ending."""
    with open_file(path, "rt", encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise ValueError(
                    f"{path}, line {number} is longer than the limit of {MAX_LINE_CHARACTERS:,} characters."
                )
            yield line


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
