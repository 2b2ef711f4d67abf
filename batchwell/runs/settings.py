"""The configs that a command on a run starts from: the run's own, then what the user has changed since."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from batchwell.configs import shipped_configs
from batchwell.runs.layers import (
    Layer,
    Settings,
    as_recorded,
    changes_since,
    read_settings,
    single_values,
    without_appended,
)
from batchwell.runs.run import RunFolder
from batchwell.runs.safe_parts import unsafe_parts
from batchwell.runs.saved_config import is_saved_config, read_config
from batchwell.saving.redaction import HIDDEN, redact

_RUN_LENGTHS = {"trainer.max_epochs", "trainer.max_steps", "trainer.max_time"}


def evaluation_configs(
    run: RunFolder, configs: Sequence[Path], flags: Sequence[str], *, tuned: bool = True
) -> list[Path | Layer]:
    """The run's saved config, which stands in for any shipped one; its decoder; what else the configs say."""
    if not run.config.is_file():
        return [_with_caution(config) for config in configs]
    decoder = [_decoder_layer(run)] if tuned and run.decoder.is_file() else []
    later = _beyond_saved(run, [config for config in configs if not _is_shipped(config)])
    return [_saved_layer(run, flags), *decoder, *map(_with_caution, later)]


def training_configs(folder: RunFolder, configs: Sequence[Path], flags: Sequence[str]) -> list[Path | Layer]:
    """For a resume, the run's saved config and what else the configs say. For a new run, the configs."""
    if (run := _resumed_run(folder, configs, flags)) is None:
        return list(configs)
    if run.sources() is None:  # then a shipped config is taken to be the one that it came from
        configs = [config for config in configs if not _is_shipped(config)]
        for config in configs:
            _require_agreement(run, config, flags)
    return [_saved_layer(run, flags), *_beyond_saved(run, configs)]


def sources_after_fit(folder: RunFolder, configs: Sequence[Path], flags: Sequence[str]) -> dict[str, Settings] | None:
    """The configs that the run's settings will have come from, once this `fit` has saved them, if that is known."""
    run = _resumed_run(folder, configs, flags)
    if (earlier := run.sources() if run else {}) is None:
        return None
    return earlier | {_source_name(each): as_recorded(each) for each in configs if not folder.has_as_config(each)}


def _require_agreement(run: RunFolder, config: Path, flags: Sequence[str]) -> None:
    """Without a record, a difference may be a later edit, which should count, or a first flag, which should stay."""
    saved, given = single_values(read_settings(run.config)), single_values(read_settings(config))
    settled = {flag.partition("=")[0].removeprefix("--").replace("init_args.", "") for flag in flags} | _RUN_LENGTHS
    for name in (name for name in given if name in saved and name not in settled):
        if given[name] != saved[name] and saved[name] not in (None, HIDDEN) and HIDDEN not in redact(str(given[name])):
            raise ValueError(
                f"{config} sets {name} to {given[name]}, but the run has {saved[name]}, perhaps from a flag. Give "
                f"--{name} as a flag, or resume with --config {run.config}."
            )


def _resumed_run(folder: RunFolder, configs: Sequence[Path], flags: Sequence[str]) -> RunFolder | None:
    """The run whose settings a `fit` continues with: the folder's, or another that it branches off unchanged."""
    parser = argparse.ArgumentParser("batchwell", add_help=False)
    parser.add_argument("--ckpt_path")
    of_configs = (read_config(config).get("ckpt_path") for config in reversed(configs))
    name = parser.parse_known_args(flags)[0].ckpt_path or next(filter(None, of_configs), "null")
    if name == "null" or (checkpoint := folder.checkpoint_to_resume(str(name))) is None:
        return None
    if folder.has_as_checkpoint(checkpoint):
        has_settings = folder.sources() is not None or not folder.has_users_config()
        return folder if folder.is_run() and has_settings else None
    other = RunFolder.of_checkpoint(checkpoint)
    return other if other and all(isinstance(each, Layer) for each in _beyond_saved(other, configs)) else None


def _saved_layer(run: RunFolder, flags: Sequence[str]) -> Layer:
    return Layer(run.config, without_appended(read_settings(run.config), flags), is_saved=True)


def _beyond_saved(run: RunFolder, configs: Sequence[Path]) -> list[Path | Layer]:
    """Of a config that the run came from, only later edits count. The rest would undo the run's first flags."""
    sources, layers = run.sources() or {}, list[Path | Layer]()
    for config in (config for config in configs if not run.has_as_config(config)):
        if (recorded := _find_source(sources, config)) is None:
            layers.append(config)
        elif not _is_shipped(config):
            layers.append(changes_since(recorded, config)._replace(is_saved=_may_be_saved(config)))
    return layers


def _find_source(sources: dict[str, Settings], config: Path) -> Settings | None:
    """A config is known by its path, else by its contents, else by the name of a source that is no longer there."""
    if (name := _source_name(config)) in sources:
        return sources[name]
    if (now := as_recorded(config)) in sources.values():
        return now
    moved = [path for path in sources if Path(path).name == config.name and not Path(path).exists()]
    return sources[moved[-1]] if moved else None


def _decoder_layer(run: RunFolder) -> Layer:
    """What `tune` saved. Its relative paths start from the run, which may have moved."""
    options = read_config(run.decoder)
    if part := next(unsafe_parts(options), None):
        raise ValueError(f"{run.decoder} asks for {part}, but may only hold a beam search's plain options.")
    for name in ("language_model", "lexicon"):
        options[name] = options.get(name) and str(run.path / Path(str(options[name])).expanduser())
    decoder = {"class_path": "batchwell.decoding.BeamSearch", "init_args": options}
    return Layer(run.decoder, {"model": {"init_args": {"decoder": decoder}}})


def _with_caution(config: Path | Layer) -> Path | Layer:
    """For commands that are run on downloads, whose checkpoints may lie anywhere."""
    if isinstance(config, Path) and _may_be_saved(config):
        return Layer(config, read_settings(config), is_saved=True)
    return config


def _may_be_saved(config: Path) -> bool:
    """A stranger can remove the header, so the name counts too."""
    return config.name == "config.yaml" or is_saved_config(config)


def _is_shipped(config: Path) -> bool:
    return config in shipped_configs().values()


def _source_name(config: Path) -> str:
    return config.stem if _is_shipped(config) else str(config.resolve())
