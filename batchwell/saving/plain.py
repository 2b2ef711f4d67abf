"""Plain values: the only ones that a checkpoint can hold and still load with `weights_only`."""

import dataclasses
from collections import UserString
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor

_LEAVES = (type(None), bool, int, float, str, bytes, Tensor)
_TEXT = (str, bytes, bytearray, memoryview, UserString)


def without_numpy(value: Any) -> Any:
    """NumPy's values as Python's, and any mapping or sequence, such as OmegaConf's, as a dict, list or tuple.

    All else stays.
    """
    if isinstance(value, np.ndarray | np.generic):
        return without_numpy(value.tolist()) if value.dtype == object else value.tolist()
    if isinstance(value, Mapping):
        return {without_numpy(key): without_numpy(item) for key, item in value.items()}
    if is_sequence(value):
        return (tuple if isinstance(value, tuple) else list)(map(without_numpy, value))
    return value


def is_sequence(value: object) -> bool:
    """Whether a value is a list, a tuple or the like, and no text."""
    return isinstance(value, Sequence) and not isinstance(value, _TEXT)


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
    if is_sequence(value):
        return (tuple if isinstance(value, tuple) else list)(to_plain(item, name) for item in value)
    raise TypeError(
        f"{name} holds a {type(value).__name__}, but it is saved in checkpoints and must be plain: "
        "numbers, text, None, lists and dicts."
    )
