"""Checks of the hooks that a user's subclass fills in."""

from typing import TypeVar

_Result = TypeVar("_Result")


def hook_result(owner: object, hook: str, kind: type, result: _Result) -> _Result:
    """Returns what a hook gave, unless it has the wrong type."""
    if not isinstance(result, kind):
        raise TypeError(f"{type(owner).__name__}.{hook} must return a {kind.__name__}, but gave {result!r:.80}.")
    return result


def refuse_removed_hooks(subclass: type) -> None:
    """An override that nothing calls would be ignored. A class lists them in `removed_hooks`, with what to use now."""
    for owner in subclass.__mro__:
        for old, new in vars(owner).get("removed_hooks", {}).items():
            if hasattr(subclass, old):
                raise TypeError(f"{subclass.__name__} defines {old}, which batchwell no longer calls. Use {new}.")
