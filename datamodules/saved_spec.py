"""Which checkpoint's `spec` a datamodule follows, and for how long."""

from typing import Any

from lightning.pytorch import Trainer

_UNSET = ...  # unlike object(), it keeps its identity through pickling


class SavedSpec:
    """One that the user gives stays. One that a Trainer's run brings stays as long as its model does."""

    def __init__(self) -> None:
        self.spec: dict[str, Any] | None = None
        self._model: object = None  # whose run brought it; None stands for the user
        self._users_spec: dict[str, Any] | None = None
        self._replaced: dict[str, Any] = {}

    def follow(self, spec: dict[str, Any] | None, trainer: Trainer | None = None) -> None:
        """Puts another in force."""
        self.spec, self._model = spec, trainer.lightning_module if trainer else None

    def expire(self, trainer: Trainer | None, stage: str | None) -> bool:
        """Drops that of a model, if this `setup` is for another model or a new training. Returns whether it did."""
        if self._model is None:
            return False
        has_ended = trainer.lightning_module is not self._model if trainer else stage in (None, "fit")
        if has_ended:
            self.follow(self._users_spec)
        return has_ended

    def apply(self, datamodule: Any) -> None:
        """Calls the datamodule's hook, and notes the attributes that it assigns. A refused `spec` is dropped."""
        if self.spec is None:
            return
        before = dict(vars(datamodule))
        try:
            datamodule.apply_saved_spec(self.spec)
        except Exception:
            self.follow(self._users_spec)
            raise
        finally:
            changed = (name for name, now in vars(datamodule).items() if before.get(name, _UNSET) is not now)
            self._replaced = {name: before.get(name, _UNSET) for name in changed}
        if self._model is None:
            self._users_spec = self.spec

    def undo(self, datamodule: Any) -> None:
        """Puts those attributes back."""
        for name, value in self._replaced.items():
            if value is _UNSET:
                vars(datamodule).pop(name, None)
            else:
                vars(datamodule)[name] = value
        self._replaced = {}
