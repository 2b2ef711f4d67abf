"""The configs that a `fit` starts from. For a resume: the run's own, then what the user has changed since."""

from collections.abc import Sequence
from pathlib import Path

from batchwell.runs.layers import (
    Config,
    Layer,
    Settings,
    Sources,
    flag_value,
    is_shipped,
    read_settings,
    record_sources,
)
from batchwell.runs.run import Run
from batchwell.runs.saved_config import FLAGS_OF_ONE_CALL, read_config
from batchwell.saving.redaction import HIDDEN, redact

_RUN_LENGTHS = {"trainer.max_epochs", "trainer.max_steps", "trainer.max_time"}


def training_configs(run: Run, configs: Sequence[Path], flags: Sequence[str]) -> tuple[list[Config], Sources | None]:
    """The configs for a `fit` in `run`, and the record of sources to save with its settings, if that is known."""
    resumed = _resumed_run(run, configs, flags)
    given = record_sources(run.other_configs(configs))
    if resumed is None:
        return list(configs), given
    recorded = resumed.sources()
    sources = None if recorded is None else recorded | given
    if recorded is None:  # then a shipped config is taken to be the one that the run came from
        configs = [config for config in configs if not is_shipped(config)]
        for config in configs:
            _require_agreement(resumed, config, flags)
    return [resumed.saved_settings(flags), *resumed.later_settings(configs)], sources


def _resumed_run(run: Run, configs: Sequence[Path], flags: Sequence[str]) -> Run | None:
    """The run whose settings a `fit` continues with: this one, or another that it branches off unchanged."""
    checkpoint = run.checkpoint_to_resume(_ckpt_path(configs, flags))
    if checkpoint is None:
        return None
    if run.checkpoints.includes(checkpoint):
        has_settings = run.sources() is not None or not run.has_users_config()
        return run if run.exists() and has_settings else None
    other = Run.of_checkpoint(checkpoint)
    if other and all(isinstance(each, Layer) for each in other.later_settings(configs)):  # it knows every config
        return other
    return None


def _ckpt_path(configs: Sequence[Path], flags: Sequence[str]) -> str | None:
    in_configs = (read_config(config).get("ckpt_path") for config in reversed(configs))
    name = flag_value(flags, "--ckpt_path") or next(filter(None, in_configs), "null")
    return None if name == "null" else str(name)


def _require_agreement(run: Run, config: Path, flags: Sequence[str]) -> None:
    """Without a record, a difference may be a later edit, which should count, or a first flag, which should stay."""
    saved = _scalar_options(read_settings(run.config))
    flagged = {flag.partition("=")[0].removeprefix("--").replace("init_args.", "") for flag in flags}
    for name, value in _scalar_options(read_settings(config)).items():
        is_settled = name in flagged or name in _RUN_LENGTHS
        is_comparable = saved.get(name) not in (None, HIDDEN) and HIDDEN not in redact(str(value))
        if is_comparable and not is_settled and value != saved[name]:
            raise ValueError(
                f"{config} sets {name} to {value}, but the run has {saved[name]}, perhaps from a flag. Give "
                f"--{name} as a flag, or resume with --config {run.config}."
            )


def _scalar_options(settings: Settings, prefix: str = "") -> Settings:
    """The options that have a number, text or the like, by the names of their flags."""
    values: Settings = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            values |= _scalar_options(value, prefix if name == "init_args" else f"{prefix}{name}.")
        elif name != "class_path" and name not in FLAGS_OF_ONE_CALL and not isinstance(value, list):
            values[f"{prefix}{name}"] = value
    return values
