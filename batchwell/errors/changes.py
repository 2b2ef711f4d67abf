"""Saying how settings differ from those that were saved, in the same words everywhere."""

from collections.abc import Mapping
from typing import Any


def describe_changes(old: Mapping[str, Any], new: Mapping[str, Any], *, max_chars: int | None = None) -> str:
    """Such as "seed was 0 and is now 1; batch_size was 4 and is now 8", or empty text if nothing differs.

    A name that one side lacks counts as None there. Each value is cut to `max_chars`.
    """
    return "; ".join(
        f"{name} was {str(old.get(name))[:max_chars]} and is now {str(new.get(name))[:max_chars]}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    )
