"""Arrays in `.npy` files that need not fit in memory."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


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

    def append(self, rows: NDArray[Any]) -> None:
        """Adds rows. The file is complete after each call."""
        with self.path.open("r+b" if self.length else "wb") as file:
            self.length += len(rows)
            # NumPy leaves room in a header for the first axis to grow, so each one fits over the last.
            header = {"descr": rows.dtype.str, "fortran_order": False, "shape": (self.length, *rows.shape[1:])}
            np.lib.format.write_array_header_1_0(file, header)
            file.seek(0, os.SEEK_END)
            file.write(rows.tobytes())
