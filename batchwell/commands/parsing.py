"""Reading the arguments of the commands that take configs."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser

from batchwell.cli import help_header
from batchwell.configs import shipped_configs
from batchwell.datamodules.base import BaseDataModule
from batchwell.runs.parsing import BatchwellCLI
from batchwell.runs.saved_config import read_config


class DataCLI(BatchwellCLI):
    """For commands that need only the datamodule."""

    def __init__(self, command: str, configs: Sequence[Path], flags: Sequence[str]) -> None:
        self.command = command
        super().__init__(configs, flags, **help_header(command))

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
        """The datamodule, with every available split open."""
        if not isinstance(self.datamodule, BaseDataModule):
            raise TypeError(f"{self.command} needs a batchwell datamodule, but got {type(self.datamodule).__name__}.")
        self.datamodule.prepare_data()
        self.datamodule.setup()
        return self.datamodule


def split_configs(args: Sequence[str]) -> tuple[list[Path], list[str]]:
    """Separates the configs from the other flags, which win over them wherever they stand."""
    parser = argparse.ArgumentParser("batchwell", add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    known, flags = parser.parse_known_args(args)
    return [_config_path(name) for name in known.config], flags


def _config_path(name: str) -> Path:
    path, shipped = Path(name).expanduser(), shipped_configs()
    if name in shipped and not path.is_file():
        return shipped[name]
    if (path / "config.yaml").is_file():
        path /= "config.yaml"
    if not path.is_file():
        raise FileNotFoundError(f"{name} is neither a config file nor a shipped config: {', '.join(shipped)}.")
    read_config(path)  # so that a broken file is reported first
    return path
