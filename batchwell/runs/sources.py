"""The record of the configs that a run came from, which tells what the user has changed in them since."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from batchwell.configs import shipped_configs
from batchwell.runs.layers import SECTIONS, Config, Layer, Settings, may_be_saved, read_settings
from batchwell.runs.saved_config import FLAGS_OF_ONE_CALL
from batchwell.saving.redaction import redact

Sources = dict[str, Settings]  # by a shipped config's name, or another's path


def is_shipped(config: Path) -> bool:
    """Whether the config comes with batchwell."""
    return config in shipped_configs().values()


def record_sources(configs: Sequence[Path]) -> Sources:
    """The configs as they are now, without their secrets."""
    return {_source_name(config): _as_recorded(config) for config in configs}


def later_changes(sources: Sources, configs: Sequence[Path]) -> list[Config]:
    """Of a config on record, only the edits since, because the rest would undo the run's flags. Any other, whole."""
    layers: list[Config] = []
    for config in configs:
        recorded = _find_source(sources, config)
        if recorded is None:
            layers.append(config)
        elif not is_shipped(config):
            settings = read_settings(config)
            of_this_call = {name: settings[name] for name in FLAGS_OF_ONE_CALL if name in settings}
            layers.append(Layer(config, _edits(recorded, settings, config) | of_this_call, may_be_saved(config)))
    return layers


def _find_source(sources: Sources, config: Path) -> Settings | None:
    """A config is known by its path, else by its contents, else by the name of a source that is no longer there."""
    if (name := _source_name(config)) in sources:
        return sources[name]
    if (contents := _as_recorded(config)) in sources.values():
        return contents
    moved = [path for path in sources if Path(path).name == config.name and not Path(path).exists()]
    return sources[moved[-1]] if moved else None


def _edits(old: Settings, new: Settings, config: Path, prefix: str = "") -> Settings:
    """What `new` says and `old` did not. That includes the secrets, which no record holds."""
    if removed := sorted(old.keys() - new.keys() - set(FLAGS_OF_ONE_CALL)):
        raise ValueError(
            f"{config} no longer sets {prefix}{removed[0]}, but the run took that from it and would keep it. "
            "Write the value that you want."
        )
    edits = {}
    for name, value in new.items():
        before = old.get(name)
        if name in old and _through_json(value) == before:
            continue
        # jsonargparse merges these, and replaces any other mapping whole.
        is_merged = isinstance(value, dict) and (name in (*SECTIONS, "init_args") or "class_path" in value)
        if is_merged and isinstance(before, dict) and before.get("class_path") == value.get("class_path"):
            value = _edits(before, value, config, f"{prefix}{name}.")
        edits[name] = value
    return edits


def _source_name(config: Path) -> str:
    return config.stem if is_shipped(config) else str(config.resolve())


def _as_recorded(config: Path) -> Settings:
    return dict(_through_json(redact(read_settings(config))))


def _through_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))
