"""Plain values: the only ones that a checkpoint can hold and still load with `weights_only`."""

import dataclasses
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor

_LEAVES = (type(None), bool, int, float, str, bytes, Tensor)


def without_numpy(value: Any) -> Any:
    """NumPy's scalars as Python's and its arrays as lists, also within lists, tuples and dicts. All else stays."""
    if isinstance(value, np.ndarray | np.generic):
        return without_numpy(value.tolist()) if value.dtype == object else value.tolist()
    if type(value) is dict:
        return {without_numpy(key): without_numpy(item) for key, item in value.items()}
    return type(value)(map(without_numpy, value)) if type(value) in (list, tuple) else value


def to_plain(value: Any, name: str) -> Any:
    """The same, with paths as text and dataclasses as dicts. Any other object is refused by its place in `name`."""
    if type(value) in _LEAVES:
        return value
    if isinstance(value, np.ndarray | np.generic):
        return to_plain(value.tolist(), name)
    if isinstance(value, PurePath):
        return str(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return {to_plain(key, name): to_plain(item, f"{name}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(to_plain(item, name) for item in value)
    raise TypeError(
        f"{name} holds a {type(value).__name__}, but it is saved in checkpoints and must be plain: "
        "numbers, text, None, lists and dicts."
    )
