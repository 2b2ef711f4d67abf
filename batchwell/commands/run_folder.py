"""A run's folder: which one a command means, and what it holds."""

import argparse
import zipfile
from collections.abc import Sequence
from pathlib import Path

from batchwell.commands.parsing import read_config
from batchwell.configs import shipped_configs

RUNS = Path("runs")

_OUTPUTS = ("checkpoints/*.ckpt", "pictures/*.png", "results.json", "predictions.jsonl")


class RunFolder:
    """The files of one run."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.checkpoints = self.path / "checkpoints"

    @classmethod
    def from_arguments(cls, command: str, configs: Sequence[Path], flags: Sequence[str]) -> "RunFolder":
        """The folder that a flag names, else the run of the checkpoint or config, else one named after the config."""
        parser = argparse.ArgumentParser("batchwell", add_help=False, allow_abbrev=False)
        parser.add_argument("--trainer.default_root_dir", dest="folder")
        parser.add_argument("--ckpt_path")
        given = parser.parse_known_args(flags)[0]
        if given.folder:
            return cls(given.folder)
        if command != "fit" and given.ckpt_path and Path(given.ckpt_path).suffix:
            run = cls(Path(given.ckpt_path).expanduser().resolve().parent.parent)
            if run._is_run():
                return run
        for config in reversed(configs):
            if (run := cls(config.parent)).config == config and run._is_run():
                return run
            trainer = read_config(config).get("trainer")
            if isinstance(trainer, dict) and trainer.get("default_root_dir"):
                return cls(str(trainer["default_root_dir"]))
        if configs or command == "fit" or {"-h", "--help"} & set(flags):
            return cls(RUNS / (configs[0].stem if configs else "default"))
        runs = sorted(str(config.parent) for config in RUNS.glob("*/config.yaml"))
        if len(runs) != 1:
            found = f"{RUNS}/ holds {', '.join(runs)}" if runs else f"there is none in {RUNS}/; batchwell fit makes one"
            raise ValueError(f"Say which run to {command}, with --config RUN/config.yaml ({found}).")
        return cls(runs[0])

    def evaluation_configs(self, configs: Sequence[Path]) -> list[Path]:
        """The run's saved config comes first, and stands in for the shipped one that it was made from."""
        if not self.config.is_file():
            return list(configs)
        own = [config for config in configs if config != self.config and config not in shipped_configs().values()]
        return [self.config, *own]

    def checkpoint_to_evaluate(self, ckpt_path: str | None) -> Path:
        """The checkpoint of that name or path; by default the run's last."""
        name = ckpt_path or "last"
        path = self.checkpoints / f"{name}.ckpt" if name in ("last", "best") else Path(name).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"There is no checkpoint {path}. Run batchwell fit first, or set --ckpt_path.")
        if not zipfile.is_zipfile(path):
            raise ValueError(f"{path} is truncated, or is no checkpoint. Set --ckpt_path to another.")
        return path

    def checkpoint_to_resume(self, ckpt_path: str | None, overwrite: bool) -> Path | None:
        """The checkpoint that `fit` starts from, if any. It refuses to lose an earlier run's."""
        saved = sorted(path for path in self.checkpoints.glob("[!.]*.ckpt"))
        if ckpt_path == "last" and not (self.checkpoints / "last.ckpt").exists():
            # A run can be killed between its first best.ckpt and its first last.ckpt.
            ckpt_path = "best" if (self.checkpoints / "best.ckpt").exists() else None
        path = self.checkpoint_to_evaluate(ckpt_path) if ckpt_path else None
        if saved and not overwrite and not self.owns(path):
            raise FileExistsError(
                f"{self.path} holds the checkpoints of an earlier run. Go on with it by --ckpt_path last, "
                "replace it by --overwrite, or name another folder by --trainer.default_root_dir."
            )
        return path

    def owns(self, checkpoint: Path | None) -> bool:
        """Whether the checkpoint is one of this run's."""
        return checkpoint is not None and checkpoint.resolve().parent == self.checkpoints.resolve()

    def clear(self) -> None:
        """Removes what an earlier run wrote, apart from its logs."""
        for pattern in _OUTPUTS:
            for path in self.path.glob(pattern):
                path.unlink()

    def _is_run(self) -> bool:
        return self.config.is_file() and self.checkpoints.is_dir()
