"""Keeping a datamodule's options in its checkpoints, for `load_from_checkpoint`."""

import inspect
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

import numpy as np
from lightning.fabric.utilities.cloud_io import _load
from lightning.pytorch import LightningDataModule
from torch import Tensor

from batchwell.plain import to_plain


class SavesOptions(LightningDataModule):
    """Notes the constructor's arguments. `save_hyperparameters` would copy whole arrays, and save any object.

    Attributes:
        unsaved_options: Arguments that stay out of checkpoints although they are plain, such as secrets.
    """

    unsaved_options: tuple[str, ...] = ()
    _arguments: dict[str, Any]
    _tuned_options: tuple[str, ...] = ()  # those that a Tuner has set since

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Sees the arguments as the caller gave them, whatever the subclasses hand on."""
        self = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        self._arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        return self

    def state_dict(self) -> dict[str, Any]:
        arguments = {**self._arguments, **{name: getattr(self, name) for name in self._tuned_options}}
        options = {}
        for name, value in arguments.items():
            if value is None or (name not in self.unsaved_options and not _holds_examples(value)):
                with suppress(TypeError):
                    options[name] = to_plain(value, name)
        return {"options": options, "unsaved options": [name for name in arguments if name not in options]}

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
        return super().load_from_checkpoint(checkpoint_path, map_location, hparams_file, weights_only, **options)


def _holds_examples(value: Any) -> bool:
    """Whether an argument is data rather than a setting: a matrix, or a collection of rows."""
    if isinstance(value, np.ndarray | Tensor):
        return value.ndim > 1
    if isinstance(value, Mapping):
        return 0 in value
    return isinstance(value, list | tuple) and any(
        isinstance(row, Mapping | list | tuple | np.ndarray) for row in value[:1]
    )
