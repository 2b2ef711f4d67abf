"""Settings from a file, and how they differ from what it said before."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from batchwell.runs.saved_config import FLAGS_OF_ONE_CALL, load_yaml, read_config
from batchwell.saving.redaction import redact

Settings = dict[str, Any]

_SECTIONS = ("model", "data", "trainer")


class Layer(NamedTuple):
    """Settings from a file.

    Attributes:
        is_saved: Whether `fit` may have written the file, for someone else.
    """

    path: Path
    settings: Settings
    is_saved: bool = False


def read_settings(path: Path) -> Settings:
    """A config, with the sections that it keeps in files of their own."""
    settings = read_config(path)
    for name in _SECTIONS:
        # Unlike Path's, this function takes text that is too long for a name.
        if isinstance(section := settings.get(name), str) and os.path.isfile(path.parent / section):  # noqa: PTH113
            settings[name] = read_config(path.parent / section)
    return settings


def as_recorded(path: Path) -> Settings:
    """A config as a run remembers it, to tell later what has changed."""
    return dict(json.loads(json.dumps(redact(read_settings(path)), default=str)))


def changes_since(recorded: Settings, path: Path) -> Layer:
    """What a config says now and did not say to the run. That includes its secrets, which no run remembers."""
    settings = read_settings(path)
    of_call = {name: settings[name] for name in FLAGS_OF_ONE_CALL if name in settings}
    return Layer(path, _changes(recorded, settings, path) | of_call)


def _changes(old: Settings, new: Settings, path: Path, place: str = "") -> Settings:
    if removed := sorted(old.keys() - new.keys() - {*FLAGS_OF_ONE_CALL}):
        raise ValueError(
            f"{path} no longer sets {place}{removed[0]}, but the run took that from it and would keep it. "
            "Write the value that you want."
        )
    changes = {}
    for name, value in new.items():
        before = old.get(name)
        if name in old and json.loads(json.dumps(value, default=str)) == before:
            continue
        # jsonargparse merges these, and replaces any other mapping whole.
        is_merged = isinstance(value, dict) and (name in (*_SECTIONS, "init_args") or "class_path" in value)
        if is_merged and isinstance(before, dict) and before.get("class_path") == value.get("class_path"):
            value = _changes(before, value, path, f"{place}{name}.")
        changes[name] = value
    return changes


def single_values(settings: Settings, prefix: str = "") -> Settings:
    """The options that have a number, text or the like, by the names of their flags."""
    values: Settings = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            values |= single_values(value, prefix if name == "init_args" else f"{prefix}{name}.")
        elif name != "class_path" and name not in FLAGS_OF_ONE_CALL and not isinstance(value, list):
            values[f"{prefix}{name}"] = value
    return values


def without_appended(settings: Settings, flags: Sequence[str]) -> Settings:
    """Takes out the items that flags such as `--trainer.callbacks+=X` append, so that repeating a command adds none."""
    for flag, following in pairwise([*flags, ""]):
        option, equals, text = flag.partition("=")
        if option.startswith("--") and option.endswith("+"):
            with suppress(yaml.YAMLError):  # the real parser reports it
                appended = load_yaml(text if equals else following)
                for item in appended if isinstance(appended, list) else [appended]:
                    _remove_last(_list_at(settings, option[2:-1]), item)
    return settings


def _list_at(settings: Any, option: str) -> list[Any]:
    for name in option.split("."):
        if isinstance(settings, Mapping):
            settings = settings.get(name, (settings.get("init_args") or {}).get(name))
    return settings if isinstance(settings, list) else []


def _remove_last(items: list[Any], appended: Any) -> None:
    def class_name(item: Any) -> str:
        return str(item.get("class_path") if isinstance(item, dict) else item).rpartition(".")[2]

    for place, item in reversed(list(enumerate(items))):
        if class_name(item) == class_name(appended) if isinstance(item, dict) else item == appended:
            del items[place]
            return
