"""A user's own images and labels: arrays, `.npy` files and `.npz` archives."""

import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Source = str | Path | np.ndarray | Tensor

_PART_WORDS = {"train": {"train", "training"}, "val": {"val", "valid", "validation"}, "test": {"test", "testing"}}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
_OTHER_WORDS = {"name", "names", "meta", "metadata", "info", "size", "fraction"}  # notes beside the data


def read_own_images(part: str, images: Source, labels: Source | None) -> dict[str, NDArray[Any]]:
    """The columns `image`, as bool, uint8 or float32, and `label`, if `labels` or the images' archive has any."""
    arrays = _arrays(images, part)
    is_archive = _is_archive(images)
    candidates = {name: array for name, array in arrays.items() if not (is_archive and _holds_labels(name, array))}
    columns = {"image": _grey(*_only(candidates, arrays, images, "images"))}
    if labels is not None:
        arrays = _arrays(labels, part)
    candidates = {name: array for name, array in arrays.items() if _holds_labels(name, array)}
    if labels is not None or (candidates and is_archive):
        source = images if labels is None else labels
        name, values = _only(candidates if len(arrays) > 1 else arrays, arrays, source, "labels")
        columns["label"] = _class_numbers(name if labels is None or _is_file(labels) else f"{part}_labels", values)
        if len(values) != len(columns["image"]):
            raise ValueError(f"The {part} split has {len(columns['image'])} images but {len(values)} labels.")
    return columns


def _is_file(source: Source) -> bool:
    return isinstance(source, str | Path)


def _is_archive(source: Source) -> bool:
    return isinstance(source, str | Path) and Path(source).suffix.lower() == ".npz"


def _arrays(source: Source, part: str) -> dict[str, NDArray[Any]]:
    """A source's arrays, by a name for messages. Of an archive that names its splits, only this part's."""
    if not isinstance(source, str | Path):
        return {f"The {part} array": np.asarray(source)}
    path = Path(source).expanduser()
    try:
        if not _is_archive(path):
            return {str(source): np.lib.format.open_memmap(path, mode="r")}
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            names = list(archive)
            usable = [key for key in names if not _OTHER_WORDS & _words(key)]
            parts = {key: {each for each, words in _PART_WORDS.items() if words & _words(key)} for key in usable}
            keys = [key for key in parts if part in parts[key] or not any(parts.values())]
            arrays = {f"{source}[{key!r}]": np.asarray(archive[key]) for key in keys}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        kind, writer = (".npz", "savez") if _is_archive(path) else (".npy", "save")
        raise ValueError(
            f"{source} is not a complete {kind} file of numbers ({error}). Write it with numpy.{writer}."
        ) from error
    if not arrays:
        raise ValueError(f"{source} has no array for the {part} split, only {names}. Name one {part}_images.")
    return arrays


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.rpartition("[")[2])}


def _holds_labels(name: str, array: NDArray[Any]) -> bool:
    return bool(_LABEL_WORDS & _words(name)) or ("arr" in _words(name) and array.ndim == 1)


def _only(
    candidates: dict[str, NDArray[Any]], arrays: dict[str, NDArray[Any]], source: Source, what: str
) -> tuple[str, NDArray[Any]]:
    if what == "images" and len(candidates) > 1:  # ids, class names and the like
        candidates = {name: array for name, array in candidates.items() if array.ndim > 1}
    if len(candidates) != 1:
        held = ", ".join(f"{name.rpartition('[')[2][:-1]} {array.shape}" for name, array in arrays.items())
        raise ValueError(f"{source} must have one array of {what}, but holds {held}. Save just 'images' and 'labels'.")
    return next(iter(candidates.items()))


def _grey(name: str, source: NDArray[Any]) -> NDArray[Any]:
    images = np.ascontiguousarray(source)
    if images.ndim < 2 or not images.size or images.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, one image per row, but is {images.dtype} of shape {images.shape}.")
    low, high, is_float = images.min(), images.max(), images.dtype.kind == "f"
    if not (low >= 0 and high <= (1 if is_float else 255)):
        raise ValueError(
            f"{name} runs from {low} to {high}, but grey values are floats in [0, 1] or integers up to 255. "
            "Scale it, or cast it to uint8."
        )
    # Integers that are all 0 or 1 are binary images, not nearly black ones.
    return images.astype(np.float32 if is_float else np.uint8 if high > 1 else np.bool_, copy=False)


def _class_numbers(name: str, labels: NDArray[Any]) -> NDArray[np.int64]:
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if (
        labels.ndim == 2
        and labels.dtype.kind in "biuf"
        and np.isin(labels, (0, 1)).all()
        and (labels.sum(1) == 1).all()
    ):
        labels = labels.argmax(1)
    if (
        labels.ndim != 1
        or labels.dtype.kind not in "biuf"
        or not (np.isfinite(labels) & (labels == np.rint(labels))).all()
    ):
        raise ValueError(f"{name} must hold one whole number per image, but is {labels.dtype} of shape {labels.shape}.")
    return np.array(labels, np.int64)
