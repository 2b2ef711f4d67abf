"""The rule for symbols and statistics: the checkpoint's, else the declared ones, else the training split's."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from batchwell.datamodules.loading.dataset import BatchDataset
from batchwell.errors.hooks import hook_result
from batchwell.saving.plain import to_plain

Name = str | tuple[str, ...]  # a key of `spec`, or the keys that lead to an entry within it

_NEITHER = (
    "The symbols and statistics come from the training split or from a checkpoint, and there is neither. Add the "
    "training data, pass ckpt_path, or call datamodule.use_saved_spec(model.spec)."
)


class Statistic(NamedTuple):
    """Something that every split needs to know about the training split, such as its symbols or its mean.

    Attributes:
        measure: Computes it from the training split's dataset, as plain values.
        declared: Returns it without that split, as from an option, or returns None.
    """

    measure: Callable[[Any], Any]
    declared: Callable[[], Any] = lambda: None


class Resolved(NamedTuple):
    """The value of each statistic that has one and, if any has none, why."""

    values: dict[Name, Any]
    problem: str | None

    def add_to(self, spec: dict[str, Any]) -> None:
        """Puts the values where a later checkpoint is searched for them."""
        for name, value in self.values.items():
            *outer, last = _keys(name)
            place = spec
            for key in outer:
                place = place.setdefault(key, {})
            place.setdefault(last, value)


def defined_by(datamodule: Any) -> dict[Name, Statistic]:
    """What its hook `define_statistics` returns."""
    defined = hook_result(datamodule, "define_statistics", dict, datamodule.define_statistics())
    for name, statistic in defined.items():
        if not (isinstance(statistic, Statistic) and all(map(callable, statistic))):
            raise TypeError(
                f"{type(datamodule).__name__}.define_statistics must give a Statistic of functions for {name!r}, "
                f"but gave {statistic!r:.80}."
            )
    return dict(defined)


def resolve(
    statistics: Mapping[Name, Statistic],
    saved_spec: Mapping[str, Any] | None,
    open_train: Callable[[], BatchDataset | None],
) -> Resolved:
    """Applies the rule. A missing value is no error yet, since Lightning loads a checkpoint only after `setup`."""
    values, problem, open_train = {}, None, cache(open_train)
    for name, statistic in statistics.items():
        try:
            value = _saved_or_declared(name, statistic, saved_spec)
            if value is None and (train := open_train()) is not None:
                value = statistic.measure(train)
        except FileNotFoundError as error:
            problem = f"{_NEITHER} {error}"
            continue
        if value is None:
            problem = _NEITHER
        else:
            values[name] = to_plain(value, f"The statistic {name!r}")  # as a checkpoint will give it
    return Resolved(values, problem)


def needs_training_split(statistics: Mapping[Name, Statistic], saved_spec: Mapping[str, Any] | None) -> bool:
    """Whether any statistic will have to be measured."""
    for name, statistic in statistics.items():
        with suppress(FileNotFoundError):  # it is declared, in a file that is missing
            if _saved_or_declared(name, statistic, saved_spec) is None:
                return True
    return False


def _saved_or_declared(name: Name, statistic: Statistic, saved_spec: Mapping[str, Any] | None) -> Any:
    saved: Any = saved_spec
    for key in _keys(name):
        saved = saved.get(key) if isinstance(saved, Mapping) else None
    return statistic.declared() if saved is None else saved


def _keys(name: Name) -> tuple[str, ...]:
    return (name,) if isinstance(name, str) else name
