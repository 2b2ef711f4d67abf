"""Keeping a datamodule's options in its checkpoints, for `load_from_checkpoint`."""

import inspect
import logging
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any, Self

import numpy as np
from lightning.fabric.utilities.cloud_io import _load
from lightning.pytorch import LightningDataModule

from batchwell.saving.plain import is_sequence, to_plain
from batchwell.saving.redaction import drop_hidden, redact
from batchwell.saving.upgrades import upgrade_datamodule_state
from batchwell.transforms.slot import Slot

log = logging.getLogger(__name__)

OPTIONS_VERSION = 1  # it rises when a default changes

_TUNABLE = ("batch_size", "eval_batch_size", "max_frames")  # a Tuner or the user may set these after construction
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
        saved: dict[str, Any] = {}
        for name, value in arguments.items():
            # `redact` takes most keys for the names of fields. Here one is just asked for again.
            may_be_secret = isinstance(value, str) and name.rpartition("_")[2] == "key"
            if value is None or (_is_setting(value) and not may_be_secret and name not in cls.unsaved_options):
                with suppress(TypeError):
                    if drop_hidden(option := redact({name: to_plain(value, name)}))[0]:
                        saved |= option
        unsaved = [name for name in arguments if name not in saved]
        self._options = {"options": saved, "unsaved options": unsaved, "options version": OPTIONS_VERSION}
        return self

    @property
    def hparams_initial(self) -> Any:
        """What loggers record of a subclass that calls `save_hyperparameters`."""
        initial = super().hparams_initial
        return type(initial)(redact(initial))

    def restore_defaults(self, version: int, given: Collection[str]) -> None:
        """Gives the options that were not `given` the defaults of an earlier `OPTIONS_VERSION`."""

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
        """Makes the datamodule of a run again. `kwargs` replace its options, and must give those that are not saved.

        The secrets in URLs and `storage_options` come from `kwargs`, or else from the environment.
        """
        start = checkpoint_path.tell() if hasattr(checkpoint_path, "tell") else None
        checkpoint = _load(checkpoint_path, map_location="cpu", weights_only=weights_only)
        if start is not None:
            checkpoint_path.seek(start)
        state = upgrade_datamodule_state(checkpoint.get(cls.__qualname__, {}))
        version = state.get("options version", OPTIONS_VERSION)
        if cls.CHECKPOINT_HYPER_PARAMS_KEY in checkpoint or hparams_file:  # a subclass uses Lightning's own way
            stored = {} if hparams_file else checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY]
            redacted = {name: value for name, value in stored.items() if drop_hidden(value)[1]}
            usable, _ = drop_hidden(redacted)
            state = {"options": redacted, "unsaved options": [name for name in redacted if name not in usable]}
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
        options = _completed(state.get("options", {}), kwargs)
        datamodule = super().load_from_checkpoint(checkpoint_path, map_location, hparams_file, weights_only, **options)
        vars(datamodule).update({name: size for name, size in state.get("sizes", {}).items() if name not in kwargs})
        if version < OPTIONS_VERSION:
            datamodule.restore_defaults(version, options)
            datamodule._options["options version"] = version  # its own checkpoints mean the same
        return datamodule


def _completed(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The saved options under the given ones. A mapping that has lost secrets needs only those to be given."""
    options, hidden = drop_hidden({name: value for name, value in saved.items() if name not in given})
    if hidden:
        log.warning("A checkpoint holds no secrets, so the environment must give those of %s.", ", ".join(hidden))
    for name, value in given.items():
        kept, lost = drop_hidden(saved.get(name))
        options[name] = {**kept, **value} if lost and isinstance(kept, dict) and isinstance(value, Mapping) else value
    return dict(options)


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
    if is_sequence(value) or (isinstance(value, np.ndarray) and value.ndim):
        return len(value) <= _MAX_ITEMS and all(isinstance(item, _SCALARS) for item in value)
    return isinstance(value, (*_SCALARS, Slot))
