"""Refusing a resume in mid-epoch whose remaining batches would be other ones."""

import warnings
from typing import Any

from batchwell.errors.changes import describe_changes
from batchwell.training.internals.counters import Counters


def require_same(saved: dict[str, Any], current: dict[str, Any], counters: Counters) -> None:
    """Compares two states of a loader, and shows both values of each setting that differs."""
    saved, current = dict(saved), dict(current)
    # A checkpoint may be older than a data setting, or than the record of the transforms.
    old_data, new_data = (side.pop("data settings", {}) for side in (saved, current))
    for name in old_data.keys() & new_data.keys():
        saved[name], current[name] = old_data[name], new_data[name]
    old_steps, new_steps = (side.pop("transforms", None) for side in (saved, current))
    if changes := describe_changes(saved, current):
        raise ValueError(
            f"Cannot resume after batch {counters.done} of epoch {counters.epoch}: {changes}. The rest of "
            "the epoch would not be the same. Restore the old settings, or resume from a checkpoint saved at an "
            "epoch's end."
        )
    if old_steps not in (None, new_steps):
        warnings.warn(f"This resume is inexact: the transforms were {old_steps} and are now {new_steps}.", stacklevel=1)
