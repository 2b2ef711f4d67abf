"""Reading a command's configs and flags, with LightningCLI."""

import argparse
import json
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn, get_args

from jsonargparse import ActionYesNo
from jsonargparse.typing import PositiveInt
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

from batchwell.cli import COMMANDS
from batchwell.commands.saved_config import FLAGS_OF_ONE_CALL, config_text, read_config
from batchwell.configs import shipped_configs
from batchwell.datamodules.base import BaseDataModule

_HINT = (
    "A command takes --config NAME_OR_PATH, then --data.OPTION, --model.OPTION or --trainer.OPTION. In a config, "
    "data and model each have a class_path and init_args. See --help, --data.help CLASS and --model.help CLASS."
)
_BOOKKEEPING = re.compile(
    "Parser key|Does not validate|Subtypes:|Errors:|Given value|Problem with given|Expected a path|.*'NoneType'>"
    "|.*subclass of RandomTransform"
)


class Parser(LightningArgumentParser):
    """A parser that reports a mistake without the screens of usage."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ValueError(message) from ex

    def dump(self, *args: Any, **options: Any) -> str:
        """What `--print_config` prints."""
        if "format" in options or options.get("with_comments"):
            return str(super().dump(*args, **options))
        return config_text(self.settings(*args, **options))

    def settings(self, *args: Any, **options: Any) -> dict[str, Any]:
        """A parsed config as plain values."""
        return dict(json.loads(super().dump(*args, format="json", **options)))

    def instantiate_classes(self, *args: Any, **kwargs: Any) -> Any:
        """Lets a constructor's error through. jsonargparse would bury its text among all the types that it tried."""
        errors = []

        def construct(kind: type, /, *arguments: Any, **options: Any) -> Any:
            try:
                return kind(*arguments, **options)
            except Exception as error:
                errors.append(error)
                raise

        self.add_instantiator(construct, object)
        try:
            return super().instantiate_classes(*args, **kwargs)
        except ValueError:
            if not errors:
                raise
        raise errors[-1]  # any earlier ones came from types that did not fit


class BatchwellCLI(LightningCLI):
    """Parses one command's arguments and instantiates its classes. Every command takes every config.

    Args:
        command: The command's name.
        configs: Its configs, as files or as text; later ones win.
        flags: Its other arguments.
    """

    def __init__(self, command: str, configs: Sequence[Path | str], flags: Sequence[str]) -> None:
        self.command, self.flags = command, flags
        # A class is known by its short name only once it is imported. A user's own may lie in the working folder.
        for package in ("callbacks", "datamodules", "decoding", "models", "transforms"):
            import_module(f"batchwell.{package}")
        if (folder := str(Path.cwd())) not in sys.path:
            sys.path.append(folder)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")
            warnings.filterwarnings("ignore", category=DeprecationWarning)  # jsonargparse's, at calls by Lightning
            super().__init__(
                LightningModule,
                LightningDataModule,
                args=[*(f"--config={path}" for path in configs), *flags],
                run=False,
                subclass_mode_model=True,
                subclass_mode_data=True,
                save_config_callback=None,
                seed_everything_default=0,  # a random seed would make a requeued job refuse its own checkpoint
                auto_configure_optimizers=False,  # it needs the parameters before the data has sized them
                load_from_checkpoint_support=False,  # it would tie checkpoints to class paths and to jsonargparse
                parser_class=Parser,
                parser_kwargs={"prog": f"batchwell {command}", "description": COMMANDS[command][1]},
            )

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        for name in FLAGS_OF_ONE_CALL:  # a config that another command has printed may hold them
            if not any(action.dest == name for action in parser._actions):
                parser.add_argument(f"--{name}", type=Any, help=argparse.SUPPRESS)
        for action in parser._actions:
            # typing caches a union in the order that any library first wrote it, and 1 batch is not 1.0 of them.
            if {*get_args(getattr(action, "_typehint", None))} == {int, float, type(None)}:
                action._typehint = int | float | None  # type: ignore[attr-defined]
        try:
            super().parse_arguments(parser, args)
        except ValueError as error:  # shortened only here, since the parsers of classes nest their messages
            raise ValueError(f"{_shorten_parser_error(str(error))}\n{_HINT}") from error

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--checkpoint_every_n_steps",
            type=PositiveInt,
            default=500,
            help="How often fit saves last.ckpt within an epoch.",
        )
        parser.add_argument(
            "--tensorboard", action=ActionYesNo, nargs="?", help="Also log to TensorBoard, in the run's folder."
        )


class DataCLI(BatchwellCLI):
    """For commands that need only the datamodule."""

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True)
        if any(flag.startswith("--print_config") for flag in self.flags):  # what is printed serves every command
            parser.add_lightning_class_args(Trainer, "trainer")
            parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True, required=False)
            return
        for unused in ("--model", "--trainer"):
            parser.add_argument(unused, type=Any, help=argparse.SUPPRESS)

    def instantiate_classes(self) -> None:
        self.config["model"] = self.config["trainer"] = None
        self.datamodule = self.parser.instantiate_classes(self.config)["data"]

    def prepared_datamodule(self) -> BaseDataModule:
        """The datamodule, with every split open that is there."""
        if not isinstance(self.datamodule, BaseDataModule):
            raise TypeError(f"{self.command} needs a batchwell datamodule, but got {type(self.datamodule).__name__}.")
        self.datamodule.prepare_data()
        self.datamodule.setup()
        return self.datamodule


def split_configs(args: Sequence[str]) -> tuple[list[Path], list[str]]:
    """Parts the configs from the other flags, which win over them wherever they stand."""
    parser = argparse.ArgumentParser("batchwell", add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    known, flags = parser.parse_known_args(args)
    return [_config_path(name) for name in known.config], flags


def _shorten_parser_error(message: str) -> str:
    """The option and the reasons, out of jsonargparse's account of every type that it tried."""
    keys = re.findall(r'Parser key "([^"]+)"', message)
    if not keys:
        return message
    lines = (line.strip().removeprefix("- ") for line in message.splitlines())
    reasons = dict.fromkeys(line for line in lines if line and not _BOOKKEEPING.match(line))
    reason = "; ".join(reasons).replace("Expected a dot import path string:", "There is no class named")
    return f"{'.'.join(dict.fromkeys(keys))}: {reason}"


def _config_path(name: str) -> Path:
    path, shipped = Path(name).expanduser(), shipped_configs()
    if name in shipped and not path.is_file():
        return shipped[name]
    if (path / "config.yaml").is_file():
        path /= "config.yaml"
    if not path.is_file():
        raise FileNotFoundError(f"{name} is neither a config file nor a shipped config: {', '.join(shipped)}.")
    read_config(path)
    return path
