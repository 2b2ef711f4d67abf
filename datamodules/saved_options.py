"""Keeping a datamodule's options in its checkpoints, for `load_from_checkpoint`."""

import inspect
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any, Self

import numpy as np
from lightning.fabric.utilities.cloud_io import _load
from lightning.pytorch import LightningDataModule

from batchwell.plain import to_plain
from batchwell.transforms.slot import Slot

_TUNABLE = ("batch_size", "eval_batch_size", "max_frames")  # a Tuner or the user may set these after construction
_SECRET_WORDS = {"auth", "credentials", "key", "password", "secret", "token"}
_SCALARS = (type(None), bool, int, float, str, np.generic, PurePath)
_MAX_ITEMS = 1000


class SavesOptions(LightningDataModule):
    """Notes the constructor's arguments. `save_hyperparameters` would copy whole arrays, and save any object.

    Attributes:
        unsaved_options: Arguments that stay out of checkpoints although they are plain.
    """

    unsaved_options: tuple[str, ...] = ()
    _options: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Sees the arguments as the caller gave them, whatever the subclasses hand on."""
        self = super().__new__(cls)
        arguments = {**dict(zip(_positional_names(cls), args, strict=False)), **kwargs}
        saved = {}
        for name, value in arguments.items():
            is_secret = isinstance(value, str) and not _SECRET_WORDS.isdisjoint(name.split("_"))
            if value is None or (_is_setting(value) and not is_secret and name not in cls.unsaved_options):
                with suppress(TypeError):
                    saved[name] = to_plain(value, name)
        self._options = {"options": saved, "unsaved options": [name for name in arguments if name not in saved]}
        return self

    def state_dict(self) -> dict[str, Any]:
        sizes = {name: to_plain(vars(self)[name], name) for name in _TUNABLE if name in vars(self)}
        return {**self._options, "sizes": sizes}

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Makes the datamodule of a run again. `kwargs` replace its options, and must give those that are not saved."""
        start = checkpoint_path.tell() if hasattr(checkpoint_path, "tell") else None
        checkpoint = _load(checkpoint_path, map_location="cpu", weights_only=weights_only)
        if start is not None:
            checkpoint_path.seek(start)
        state = checkpoint.get(cls.__qualname__, {})
        if cls.CHECKPOINT_HYPER_PARAMS_KEY in checkpoint or hparams_file:  # a subclass uses Lightning's own way
            state = {}
        elif "options" not in state:
            warnings.warn(
                f"The checkpoint holds no options of a {cls.__name__}, so all that you do not pass are the defaults.",
                stacklevel=2,
            )
        if missing := [name for name in state.get("unsaved options", ()) if name not in kwargs]:
            raise ValueError(
                f"A checkpoint cannot hold this run's {' and '.join(missing)}. Pass them again, as in "
                f"{cls.__name__}.load_from_checkpoint(path, {missing[0]}=...)."
            )
        options = {**state.get("options", {}), **kwargs}
        datamodule = super().load_from_checkpoint(checkpoint_path, map_location, hparams_file, weights_only, **options)
        vars(datamodule).update({name: size for name, size in state.get("sizes", {}).items() if name not in kwargs})
        return datamodule


def _positional_names(cls: type) -> list[str]:
    """The names of the constructor's positional arguments. `*args` is taken to go on to the parent class."""
    names = []
    for constructor in (vars(each)["__init__"] for each in cls.__mro__[:-1] if "__init__" in vars(each)):
        arguments = inspect.getfullargspec(constructor)
        names += arguments.args[1:]
        if not arguments.varargs:
            break
    return names


def _is_setting(value: Any) -> bool:
    """Whether an argument is a setting, and not an object or a collection of examples."""
    if isinstance(value, Mapping):
        return len(value) <= _MAX_ITEMS and all(isinstance(key, str) and _is_setting(value[key]) for key in value)
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return len(value) <= _MAX_ITEMS and all(isinstance(item, _SCALARS) for item in value)
    return isinstance(value, (*_SCALARS, Slot))
