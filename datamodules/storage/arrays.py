"""Arrays in `.npy` files that need not fit in memory."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.batch.containers import Ragged
from batchwell.batch.rows import gather_examples


class MappedArray:
    """A `.npy` file, mapped read-only on first use. It pickles as its path, so spawned workers share its pages."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def array(self) -> NDArray[Any]:
        """The contents, as a plain array: `np.memmap` slows every indexing."""
        return np.asarray(np.load(self.path, mmap_mode="r"))

    def __reduce__(self) -> tuple[type["MappedArray"], tuple[Path]]:
        return MappedArray, (self.path,)


class ArrayWriter:
    """Writes a `.npy` file a few rows at a time. The first rows set its type and the shape of a row."""

    def __init__(self, path: Path) -> None:
        self.path, self.length = path, 0
        self._layout: tuple[np.dtype[Any], tuple[int, ...]] | None = None

    def append(self, rows: NDArray[Any]) -> None:
        """Adds rows. The file is complete after each call."""
        if self.length and (rows.dtype, rows.shape[1:]) != self._layout:
            raise ValueError(f"{self.path.name} holds rows of {self._layout}, not {rows.dtype, rows.shape[1:]}.")
        self._layout = (rows.dtype, rows.shape[1:])
        with self.path.open("r+b" if self.length else "wb") as file:
            self.length += len(rows)
            # NumPy leaves room in a header for the first axis to grow, so each one fits over the last.
            header = {"descr": rows.dtype.str, "fortran_order": False, "shape": (self.length, *rows.shape[1:])}
            np.lib.format.write_array_header_1_0(file, header)
            file.seek(0, os.SEEK_END)
            file.write(np.ascontiguousarray(rows).data)


def gather_ragged(values: NDArray[Any], offsets: NDArray[np.int64], indices: NDArray[np.int64]) -> Ragged:
    """Copies sequences into a batch. Sequence `i` is `values[offsets[i]:offsets[i + 1]]`."""
    return Ragged(*gather_examples(values, [offsets], indices))
