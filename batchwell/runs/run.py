"""A run's folder: which one a command means, and what it holds."""

import argparse
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from batchwell.runs.layers import Settings
from batchwell.runs.outputs import RECORD_OF_OUTPUTS, is_output
from batchwell.runs.saved_config import is_saved_config, is_unedited, read_config
from batchwell.saving.whole_files import keep_copy, write_whole
from batchwell.training.checkpoint_files import is_runs_own, newest_checkpoint, requeue_checkpoints, saved_step

log = logging.getLogger(__name__)

RUNS = Path("runs")

_KEPT = ("", ".previous", ".previous-[0-9]*")
# Every run writes these.
_STATE = (
    *(f"checkpoints/{name}{kind}.ckpt" for name in ("last", "best", "requeue") for kind in _KEPT),
    *("checkpoints/.last.partial", "checkpoints/.best.partial", "hpc_ckpt_[0-9]*.ckpt"),
    *("logs/version_*/metrics.csv", "logs/version_*/hparams.yaml"),
    *("tensorboard/events.out.tfevents.*", "tensorboard/hparams.yaml", "results.json", RECORD_OF_OUTPUTS),
)
_PICTURES = ("pictures/samples.png", "pictures/reconstructions.png", "pictures/curves.png")
# A file of one of these names may be the user's.
_OUTPUTS = (
    *_PICTURES,
    *(
        name.format(kind)
        for name in ("predictions{}.jsonl", "submission{}.csv", "errors{}.txt", "classes{}.csv", "decoder{}.yaml")
        for kind in (*_KEPT, ".trial")
    ),
    *(name.format(kind) for name in ("decoder/lm{}.arpa", "decoder/lexicon{}.txt") for kind in _KEPT),
)


class RunFolder:
    """The files of one run."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.decoder = self.path / "decoder.yaml"
        self.checkpoints = self.path / "checkpoints"
        self._record_of_sources = self.path / ".sources.json"

    @classmethod
    def from_arguments(cls, command: str, configs: Sequence[Path], flags: Sequence[str]) -> "RunFolder":
        """The folder that a flag names, else the run of the checkpoint or config, else one named after the config."""
        parser = argparse.ArgumentParser("batchwell", add_help=False)
        parser.add_argument("--trainer.default_root_dir", dest="folders", action="append", default=[])
        parser.add_argument("--trainer", dest="folders", action="append", type=lambda text: _root_in(text, Path()))
        parser.add_argument("--ckpt_path")
        given = parser.parse_known_args(flags)[0]
        if named := [folder for folder in given.folders if folder not in (None, "", "null")]:
            return cls(named[-1])
        if command != "fit" and Path(given.ckpt_path or "").suffix and (run := cls.of_checkpoint(given.ckpt_path)):
            return run
        for config in reversed(configs):
            home, settings = cls(config.parent), read_config(config)
            root = settings.get("trainer.default_root_dir") or _root_in(settings.get("trainer"), config.parent)
            if home.config == config and (home.is_run() or (root is None and is_unedited(config))):
                return home
            if root is not None:
                if command == "fit" and is_saved_config(config) and cls(root).is_run():
                    _mind_copied_config(config, root, flags)
                return cls(root)
        if configs or command == "fit" or any(flag.startswith(("-h", "--help", "--print_config")) for flag in flags):
            return cls(RUNS / (configs[0].stem if configs else "default"))
        runs = sorted(str(config.parent) for config in RUNS.glob("*/config.yaml"))
        if len(runs) != 1:
            found = f"{RUNS}/ holds {', '.join(runs)}" if runs else f"there is none in {RUNS}/; batchwell fit makes one"
            raise ValueError(f"Say which run to {command}, with --config RUN/config.yaml ({found}).")
        return cls(runs[0])

    @classmethod
    def of_checkpoint(cls, checkpoint: str | Path) -> "RunFolder | None":
        """The run that a checkpoint lies in, if any."""
        path = Path(checkpoint).expanduser().resolve()
        run = cls(path.parent if path.name.startswith("hpc_ckpt_") else path.parent.parent)
        return run if run.is_run() else None

    def is_run(self) -> bool:
        """Whether `fit` has run here."""
        if is_saved_config(self.config):
            return any((self.path / name).exists() for name in ("checkpoints", "logs", "results.json"))
        return self.config.is_file() and any(self._checkpoint_path(name).exists() for name in ("last", "best"))

    def has_users_config(self) -> bool:
        """An edited copy of a saved config is the user's too, unless it has its run beside it."""
        if not self.config.exists() or is_unedited(self.config):
            return False
        return not (is_saved_config(self.config) and self.is_run())

    def has_as_config(self, config: Path) -> bool:
        """Whether that file is the folder's `config.yaml`."""
        return self.config.exists() and config.samefile(self.config)

    def has_as_checkpoint(self, checkpoint: Path | None) -> bool:
        """Whether training from it continues this run."""
        return is_runs_own(checkpoint, self.checkpoints, self.path)

    def sources(self) -> dict[str, Settings] | None:
        """The configs that the run's settings came from, as they were then. Runs of 0.2 and earlier have no record."""
        return read_config(self._record_of_sources) if self._record_of_sources.is_file() else None

    def checkpoint_to_evaluate(self, ckpt_path: str | None) -> Path:
        """The checkpoint of that name or path; by default the run's last."""
        path = self._checkpoint_path(ckpt_path or "last")
        if not path.is_file():
            raise FileNotFoundError(f"There is no checkpoint {path}. Run batchwell fit first, or set --ckpt_path.")
        if saved_step(path) is None:
            raise ValueError(f"{path} is truncated, or is no checkpoint of a Trainer. Set --ckpt_path to another.")
        return path

    def checkpoint_to_resume(self, ckpt_path: str | None) -> Path | None:
        """The checkpoint that `fit` starts from, if any."""
        if ckpt_path == "last" and not self._checkpoint_path("last").exists():
            # A run can be killed between its first best.ckpt and its first last.ckpt.
            ckpt_path = "best" if (self.checkpoints / "best.ckpt").exists() else None
        return self.checkpoint_to_evaluate(ckpt_path) if ckpt_path else None

    def files_to_replace(self, checkpoint: Path | None, *, overwrite: bool) -> list[Path]:
        """What a new run removes of an earlier one. It refuses to lose that run unasked, or a file of the user's."""
        if self.has_as_checkpoint(checkpoint):
            return []
        if self.has_users_config():
            raise FileExistsError(
                f"{self.config} is your own file, and fit would save the run's settings in its place. "
                "Rename it, or name another folder with --trainer.default_root_dir."
            )
        if not overwrite and (any(self.checkpoints.glob("[!.]*.ckpt")) or requeue_checkpoints(self.path)):
            raise FileExistsError(
                f"{self.path} holds the checkpoints of an earlier run. Resume it with --ckpt_path last, "
                "replace it with --overwrite, or name another folder with --trainer.default_root_dir."
            )
        if not (overwrite and self.config.exists()):  # without a config there was no run, and the files are not ours
            return []
        state, outputs = ([path for name in names for path in self.path.glob(name)] for names in (_STATE, _OUTPUTS))
        written = [path for path in outputs if path.is_file() and is_output(path, self.path)]
        if others := sorted(str(path.relative_to(self.path)) for path in {*outputs} - {*written}):
            log.warning("These files are kept, since the earlier run is not known to have written them: %s.", others)
        return [*state, *written, *([self.decoder] if self.decoder in outputs else [])]

    def open(self, config_text: str, sources: dict[str, Settings] | None, stale: Sequence[Path]) -> None:
        """Makes way for a `fit` that has taken its first step, and saves its config."""
        is_new_run = bool(stale) or not self.config.exists()
        for picture in (self.path / name for name in _PICTURES if is_new_run):
            if picture.is_file() and not is_output(picture, self.path):
                keep_copy(picture)
        if self.has_users_config():
            log.warning("%s is your own file, so the settings of this fit are not saved there.", self.config)
        else:
            if self.config.exists() and not is_unedited(self.config):
                log.warning("%s may hold your edits, and is kept as %s.", self.config, keep_copy(self.config).name)
            with write_whole(self.config) as partial:
                partial.write_text(config_text, encoding="utf-8")
            if sources is not None:
                with write_whole(self._record_of_sources) as partial:
                    partial.write_text(json.dumps(sources), encoding="utf-8")
        if self.decoder in stale and not is_output(self.decoder, self.path):
            keep_copy(self.decoder)  # it cannot stay, since the new run would decode with it
        for path in stale:
            path.unlink(missing_ok=True)
            with suppress(OSError):
                path.parent.rmdir()  # only if it is empty

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second `fit` out. The system frees the lock when the process ends, however it does."""
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise FileExistsError(
                f"Another fit is running in {self.path}. Wait for it, or set --trainer.default_root_dir."
            ) from None
        try:
            yield
        finally:
            with suppress(OSError):  # Windows keeps an open file, and removes it on release
                Path(lock.lock_file).unlink()
            lock.release()
            with suppress(OSError):
                for folder in created:
                    folder.rmdir()  # only if the run wrote nothing

    def _checkpoint_path(self, name: str) -> Path:
        if name == "last":
            return newest_checkpoint(self.checkpoints, self.path)
        return self.checkpoints / "best.ckpt" if name == "best" else Path(name).expanduser()


def is_runs_config(config: Path) -> bool:
    """Whether `fit` seems to have written it. A stranger can remove the header, so a run beside it counts too."""
    home = RunFolder(config.parent)
    return is_saved_config(config) or (home.has_as_config(config) and home.is_run())


def _root_in(trainer: Any, folder: Path) -> str | None:
    """The `default_root_dir` of Trainer settings: a mapping, its text, or a file that is relative to `folder`."""
    if isinstance(trainer, str):
        is_file = os.path.isfile(folder / trainer)  # noqa: PTH113 (unlike Path's, it takes text too long for a name)
        with suppress(yaml.YAMLError):  # the real parser reports it
            trainer = read_config(folder / trainer) if is_file else yaml.safe_load(trainer)
    root = trainer.get("default_root_dir") if isinstance(trainer, dict) else None
    return str(root) if root else None


def _mind_copied_config(config: Path, root: str, flags: Sequence[str]) -> None:
    """Version 0.1 saved the folder in a run's config, so a copy of one still leads there."""
    problem = f"{config} is a copy of a run's config, and its default_root_dir names the run in {root}."
    if any(flag.startswith("--overwrite") for flag in flags):
        raise FileExistsError(f"{problem} Say which folder to overwrite with --trainer.default_root_dir.")
    log.warning("%s Set --trainer.default_root_dir to train elsewhere.", problem)
