"""Reads speech features from HDF5, in Fuel's `H5PYDataset` layout or in PyTables groups. It unpickles nothing."""

import pickletools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwell.errors.extras import import_extra

_STRING_OPCODES = {"STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE"}
_LIST_OPCODES = {"PROTO", "FRAME", "MARK", "LIST", "EMPTY_LIST", "TUPLE", "APPEND", "APPENDS", "STOP"}
_MEMO_OPCODES = {"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"}


class FuelHeader(NamedTuple):
    """What a file says about itself: its symbols, the size of each split, and any means and deviations."""

    symbols: list[str]
    sizes: dict[str, int]
    statistics: dict[str, list[float]] | None


def read_header(path: Path) -> FuelHeader:
    """Reads the symbols and the splits."""
    with _open(path) as file:
        if "phones_list" not in file.attrs:
            raise ValueError("it has no root attribute phones_list, which names the labels")
        stored = file.attrs["phones_list"]
        stored = stored.tobytes() if isinstance(stored, np.void) else stored
        names = _pickled_strings(stored) if isinstance(stored, bytes) else stored
        symbols = [name.decode() if isinstance(name, bytes) else str(name) for name in names]
        if not symbols or len(set(symbols)) != len(symbols):
            raise ValueError(f"phones_list must name each label once, got {symbols}")
        sizes = {split: len(sources["features"][1]) for split, sources in _splits(file).items()}
        if not {"means", "stds"} <= file.attrs.keys():
            return FuelHeader(symbols, sizes, None)
        mean, std = (np.asarray(file.attrs[name], np.float32).ravel() for name in ("means", "stds"))
        if mean.shape != std.shape or not np.isfinite([mean, std]).all() or (std < 0).any():
            raise ValueError("means and stds must be finite and of one size, and no deviation below 0")
        return FuelHeader(symbols, sizes, {"mean": mean.tolist(), "std": np.where(std > 0, std, 1).tolist()})


def read_utterances(path: Path, split: str, rows: Iterable[int]) -> Iterator[tuple[NDArray[Any], NDArray[Any], Any]]:
    """Checked features `[T, D]`, labels `[L]` as stored, and each frame's label position if the file has alignments."""
    num_symbols = len(read_header(path).symbols)
    with _open(path) as file:
        sources = _splits(file)[split]
        width = _row(*sources["features"], 0, f"utterance 0 of {split}").shape[-1]
        for number in rows:
            place = f"utterance {number} of {split}"
            features, labels = (_row(*sources[name], number, place) for name in ("features", "phonemes"))
            if features.ndim != 2 or not features.size or features.shape[1] != width:
                raise ValueError(f"{place} has features of shape {features.shape}, not [frames, {width}]")
            if not np.isfinite(features).all():
                raise ValueError(f"{place} has features that are NaN or infinite")
            if not np.isin(labels, np.arange(num_symbols)).all():
                raise ValueError(f"{place} has labels outside the {num_symbols} of phones_list")
            positions = None
            if "alignments" in sources:
                alignment = _row(*sources["alignments"], number, place)
                if alignment.shape != (len(features), labels.size):
                    raise ValueError(f"{place} has an alignment of shape {alignment.shape}, not [frames, labels]")
                positions = np.where(alignment.any(1), alignment.argmax(1), -1)
            yield features.astype(np.float32), labels.ravel().astype(np.int64), positions


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    h5py = import_extra("h5py", "hdf5")
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Set file to a Fuel or PyTables HDF5 file.")
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"Cannot read {path}: {error}. Expected Fuel or PyTables HDF5 with the sources features and phonemes."
        ) from None


def _splits(file: Any) -> dict[str, dict[str, tuple[Any, Any]]]:
    """For each split and source: its dataset, and the rows of it that the split has."""
    splits: dict[str, dict[str, tuple[Any, Any]]] = {}
    if "split" in file.attrs:
        for entry in file.attrs["split"]:
            if entry["available"]:
                listed = "indices" in entry.dtype.names and entry["indices"]
                rows = file[entry["indices"]][:] if listed else range(entry["start"], entry["stop"])
                splits.setdefault(entry["split"].decode(), {})[entry["source"].decode()] = file[entry["source"]], rows
    else:
        for name, group in file.items():
            if hasattr(group, "keys") and "features" in group:
                wanted = {"features", "phonemes", "alignments"} & group.keys()
                splits[name] = {source: (group[source], range(len(group[source]))) for source in wanted}
    if not splits:
        raise ValueError("it has neither a split table nor a group for each split")
    return splits


def _row(dataset: Any, rows: Any, number: int, place: str) -> NDArray[Any]:
    values = np.asarray(dataset[rows[number]])
    shapes = dataset.dims[0]["shapes"] if "shapes" in dataset.dims[0] else dataset.file.get(f"{dataset.name}_shapes")
    shape = values.shape if shapes is None else tuple(np.ravel(shapes[rows[number]]).tolist())
    try:
        return values.reshape(shape)
    except ValueError:
        raise ValueError(f"{place} has {values.size} values in {dataset.name}, but the shape {shape}") from None


def _pickled_strings(pickled: bytes) -> list[Any]:
    """PyTables pickles a list attribute. Its strings can be read off the opcodes, with nothing run."""
    strings = []
    for opcode, argument, _ in pickletools.genops(pickled):
        if opcode.name in _STRING_OPCODES:
            strings.append(argument)
        elif opcode.name not in _LIST_OPCODES | _MEMO_OPCODES:
            raise ValueError(f"phones_list is a pickle of more than a list of strings ({opcode.name})")
    return strings
