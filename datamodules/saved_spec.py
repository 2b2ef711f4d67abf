"""Which checkpoint's `spec` a datamodule follows, and for how long."""

from typing import Any, NamedTuple

from lightning.pytorch import Trainer

_UNSET = ...  # unlike object(), it keeps its identity through pickling


class _Source(NamedTuple):
    """A `spec`, and the model whose run brought it. None stands for the user."""

    spec: dict[str, Any]
    model: object


class SavedSpec:
    """One that the user gives stays. One that a Trainer's run brings stays as long as its model does."""

    def __init__(self) -> None:
        self._current: _Source | None = None
        self._users: _Source | None = None
        self._replaced: dict[str, Any] = {}

    @property
    def spec(self) -> dict[str, Any]:
        """The one in force, or an empty one."""
        return self._current.spec if self._current else {}

    def follow(self, spec: dict[str, Any], trainer: Trainer | None) -> None:
        """Puts another in force."""
        self._current = _Source(spec, trainer.lightning_module if trainer else None)
        if trainer is None:
            self._users = self._current

    def expire(self, trainer: Trainer | None, stage: str | None) -> bool:
        """Drops that of a model, if this `setup` is for another model or a new training. Returns whether it did."""
        if self._current is None or self._current.model is None:
            return False
        has_ended = trainer.lightning_module is not self._current.model if trainer else stage in (None, "fit")
        if has_ended:
            self._current = self._users
        return has_ended

    def apply(self, datamodule: Any) -> None:
        """Calls the datamodule's hook, and notes the attributes that it assigns."""
        if self._current is None:
            return
        before = dict(vars(datamodule))
        try:
            datamodule.apply_saved_spec(self._current.spec)
        except Exception:
            self._current = None
            raise
        changed = (name for name, now in vars(datamodule).items() if before.get(name, _UNSET) is not now)
        self._replaced = {name: before.get(name, _UNSET) for name in changed}

    def undo(self, datamodule: Any) -> None:
        """Puts those attributes back."""
        for name, value in self._replaced.items():
            if value is _UNSET:
                vars(datamodule).pop(name, None)
            else:
                vars(datamodule)[name] = value
        self._replaced = {}
