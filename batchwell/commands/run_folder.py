"""A run's folder: which one a command means, and what it holds."""

import argparse
import json
import logging
import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from batchwell.commands.saved_config import is_saved_config, is_unedited, read_config
from batchwell.configs import shipped_configs
from batchwell.files import keep_copy, write_whole

log = logging.getLogger(__name__)

RUNS = Path("runs")

_OUTPUTS = (
    *(f"checkpoints/{name}{kind}.ckpt" for name in ("last", "best") for kind in ("", ".previous*")),
    *("checkpoints/.last.partial", "checkpoints/.best.partial"),
    *(f"pictures/{name}.png" for name in ("samples", "reconstructions", "curves", "batch")),
    *(
        name.format(kind)
        for name in (
            "predictions{}.jsonl",
            "submission{}.csv",
            "errors{}.txt",
            "classes{}.csv",
            "decoder{}.yaml",
            "decoder/lm{}.arpa",
            "decoder/lexicon{}.txt",
        )
        for kind in ("", ".previous*", ".trial")
    ),
    *("logs/version_*/metrics.csv", "logs/version_*/hparams.yaml"),
    *("tensorboard/events.out.tfevents.*", "tensorboard/hparams.yaml", "results.json"),
)


class RunFolder:
    """The files of one run."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.decoder = self.path / "decoder.yaml"
        self.checkpoints = self.path / "checkpoints"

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
        if command != "fit" and given.ckpt_path and Path(given.ckpt_path).suffix:
            run = cls(Path(given.ckpt_path).expanduser().resolve().parent.parent)
            if run.is_run():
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

    def evaluation_configs(self, configs: Sequence[Path], *, tuned: bool = True) -> list[Path | str]:
        """The run's saved config, which stands in for the shipped one that it came from; its decoder; the others."""
        if not self.config.is_file():
            return list(configs)
        own = [config for config in configs if config != self.config and config not in shipped_configs().values()]
        return [self.config, *([self._decoder_config()] if tuned and self.decoder.is_file() else []), *own]

    def checkpoint_to_evaluate(self, ckpt_path: str | None) -> Path:
        """The checkpoint of that name or path; by default the run's last."""
        name = ckpt_path or "last"
        path = self.checkpoints / f"{name}.ckpt" if name in ("last", "best") else Path(name).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"There is no checkpoint {path}. Run batchwell fit first, or set --ckpt_path.")
        if not _is_checkpoint(path):
            raise ValueError(f"{path} is truncated, or is no checkpoint of a Trainer. Set --ckpt_path to another.")
        return path

    def checkpoint_to_resume(self, ckpt_path: str | None) -> Path | None:
        """The checkpoint that `fit` starts from, if any."""
        if ckpt_path == "last" and not (self.checkpoints / "last.ckpt").exists():
            # A run can be killed between its first best.ckpt and its first last.ckpt.
            ckpt_path = "best" if (self.checkpoints / "best.ckpt").exists() else None
        return self.checkpoint_to_evaluate(ckpt_path) if ckpt_path else None

    def files_to_replace(self, checkpoint: Path | None, *, overwrite: bool) -> list[Path]:
        """What a new run removes of an earlier one. It refuses to lose that run unasked, or a file of the user's."""
        if self._holds(checkpoint):
            return []
        if self._has_users_config():
            raise FileExistsError(
                f"{self.config} is your own file, and fit would save the run's settings in its place. "
                "Rename it, or name another folder with --trainer.default_root_dir."
            )
        if not overwrite and any(self.checkpoints.glob("[!.]*.ckpt")):
            raise FileExistsError(
                f"{self.path} holds the checkpoints of an earlier run. Resume it with --ckpt_path last, "
                "replace it with --overwrite, or name another folder with --trainer.default_root_dir."
            )
        # Without a config there was no run, and files of these names are someone else's.
        patterns = _OUTPUTS if overwrite and self.config.exists() else ("checkpoints/best.ckpt",)
        return [path for pattern in patterns for path in self.path.glob(pattern)]

    def open(self, config_text: str, checkpoint: Path | None, stale: Sequence[Path]) -> None:
        """Makes way for a `fit` that has taken its first step from `checkpoint`, and saves its config."""
        if self._has_users_config():
            log.warning("%s is your own file, so the settings of this fit are not saved there.", self.config)
        else:
            if self.config.exists() and not is_unedited(self.config):
                log.warning("%s may hold your edits, and is kept as %s.", self.config, keep_copy(self.config).name)
            with write_whole(self.config) as path:
                path.write_text(config_text, encoding="utf-8")
        for path in stale:
            path.unlink(missing_ok=True)
            with suppress(OSError):
                path.parent.rmdir()  # only if it is empty
        last, best = self.checkpoints / "last.ckpt", self.checkpoints / "best.ckpt"
        if checkpoint and self._holds(checkpoint) and last.exists() and not last.samefile(checkpoint):
            kept = " and ".join(keep_copy(path).name for path in (last, best) if path.exists())
            log.warning("The run goes back to %s. Its checkpoints so far are kept as %s.", checkpoint.name, kept)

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

    def _decoder_config(self) -> str:
        """What `tune` saved, as the text of a config. Its relative paths start from the run, which may have moved."""
        options = read_config(self.decoder)
        for name in ("language_model", "lexicon"):
            options[name] = options.get(name) and str(self.path / Path(str(options[name])).expanduser())
        decoder = {"class_path": "batchwell.decoding.BeamSearch", "init_args": options}
        return json.dumps({"model": {"init_args": {"decoder": decoder}}}, ensure_ascii=False)

    def is_run(self) -> bool:
        """Whether `fit` has run here."""
        if is_saved_config(self.config):
            return any((self.path / name).exists() for name in ("checkpoints", "logs", "results.json"))
        return self.config.is_file() and any((self.checkpoints / f"{name}.ckpt").exists() for name in ("last", "best"))

    def _has_users_config(self) -> bool:
        """An edited copy of a saved config is the user's too, unless it has its run beside it."""
        if not self.config.exists() or is_unedited(self.config):
            return False
        return not (is_saved_config(self.config) and self.is_run())

    def _holds(self, checkpoint: Path | None) -> bool:
        return checkpoint is not None and checkpoint.resolve().parent == self.checkpoints.resolve()


def _is_checkpoint(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(b"state_dict" in archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))
    return False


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
