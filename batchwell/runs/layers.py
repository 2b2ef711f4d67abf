"""The layers that a command's settings are made of: configs, parts of them, and flags."""

import argparse
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from batchwell.runs.saved_config import is_saved_config, load_yaml, read_config, with_public_paths

Settings = dict[str, Any]

SECTIONS = ("model", "data", "trainer")


class Layer(NamedTuple):
    """Settings from a file.

    Attributes:
        is_saved: Whether `fit` may have written the file, for someone else.
    """

    path: Path
    settings: Settings
    is_saved: bool = False


Config = Path | Layer  # a whole file, or settings that were taken from one


def read_settings(path: Path) -> Settings:
    """A config in today's form, with the sections that it keeps in files of their own."""
    return dict(with_public_paths(read_as_written(path)))


def read_as_written(path: Path) -> Settings:
    """The same, with its import paths left as they are."""
    settings = read_config(path)
    for name in SECTIONS:
        if is_file_name(settings.get(name), path.parent):
            settings[name] = read_config(path.parent / settings[name])
    return settings


def is_file_name(value: object, folder: Path) -> bool:
    """Whether a setting names a file, relative to `folder`."""
    return isinstance(value, str) and os.path.isfile(folder / value)  # noqa: PTH113 (Path's fails on long text)


def may_be_saved(config: Path) -> bool:
    """Whether `fit` may have written it. A stranger can remove the header, so the name counts too."""
    return config.name == "config.yaml" or is_saved_config(config)


def with_caution(config: Config) -> Config:
    """Marks a config that may be a stranger's, for the commands that are run on downloaded checkpoints."""
    if isinstance(config, Path) and may_be_saved(config):
        return Layer(config, read_settings(config), is_saved=True)
    return config


def flag_value(flags: Sequence[str], name: str) -> str | None:
    """The text that one flag was last given, for decisions that come before the real parser."""
    parser = argparse.ArgumentParser("batchwell", add_help=False)
    parser.add_argument(name, dest="value")
    value: str | None = parser.parse_known_args(flags)[0].value
    return value


def without_appended(settings: Settings, flags: Sequence[str]) -> Settings:
    """Takes out the items that flags such as `--trainer.callbacks+=X` append, so that repeating a command adds none."""
    for flag, following in pairwise([*flags, ""]):
        option, equals, text = flag.partition("=")
        if option.startswith("--") and option.endswith("+"):
            with suppress(yaml.YAMLError):  # the real parser reports it
                appended = with_public_paths(load_yaml(text if equals else following))
                items = appended if isinstance(appended, list) else [appended]
                for item in items:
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
        is_same = class_name(item) == class_name(appended) if isinstance(item, dict) else item == appended
        if is_same:
            del items[place]
            return
