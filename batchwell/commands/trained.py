"""A run's trained model, for the commands that use one without a Trainer."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser

from batchwell.cli import COMMANDS
from batchwell.commands.parsing import TRUST_HELP, BatchwellCLI
from batchwell.models.speech.acoustic import AcousticModel
from batchwell.runs.run import RunFolder
from batchwell.runs.settings import evaluation_configs
from batchwell.transcription.checkpoints import load_model


def run_parser(command: str, example_flag: str) -> argparse.ArgumentParser:
    """A parser of the run, its checkpoint and the device."""
    epilog = f"Flags such as {example_flag} override the run's config."
    parser = argparse.ArgumentParser(
        f"batchwell {command}", description=COMMANDS[command][1], epilog=epilog, allow_abbrev=False
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="A run's folder or config, or a checkpoint.")
    parser.add_argument("--ckpt_path", default="last", help="last, best or a path; by default last.")
    parser.add_argument("--device", help="Such as cpu or cuda:1; by default a GPU if there is one.")
    return parser


def parse_run_arguments(parser: argparse.ArgumentParser, args: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The command's own options, and the flags that are meant for the run's config."""
    parser.add_argument("--trust", action="store_true", help=TRUST_HELP)
    own, flags, pending = [], [], iter(args)
    for argument in pending:
        if argument.startswith(("--model.", "--data.")):
            flags += [argument] if "=" in argument else [argument, next(pending, "")]
        else:
            own.append(argument)
    options = parser.parse_intermixed_args(own)
    return options, [*flags, "--trust"] if options.trust else flags


class TrainedRun:
    """Loads a speech model with its run's config or, from a checkpoint outside any run, without one.

    Attributes:
        folder: The run, if there is one.
        datamodule: Its datamodule, not yet set up.
        model: The model, in evaluation mode.
    """

    def __init__(self, command: str, options: argparse.Namespace, flags: Sequence[str], *, tuned: bool = True) -> None:
        given = options.run.expanduser()
        is_checkpoint = given.is_file() and given.suffix not in (".yaml", ".yml")
        folder = RunFolder(
            given.resolve().parent.parent if is_checkpoint else given.parent if given.is_file() else given
        )
        self.folder, self.datamodule, model = None, None, None
        if folder.is_run():
            configs = [given] if given.is_file() and not is_checkpoint else []
            cli = ModelCLI(command, evaluation_configs(folder, configs, flags, tuned=tuned), flags)
            self.folder, self.datamodule, model = folder, cli.datamodule, cli.model
            if not isinstance(model, AcousticModel):
                raise TypeError(f"{command} needs a speech model, but {folder.path} holds a {type(model).__name__}.")
        elif not is_checkpoint:
            raise FileNotFoundError(f"{given} is neither a run's folder nor a checkpoint. The run comes first.")
        elif flags and flags != ["--trust"]:
            raise ValueError(f"{flags[0]} changes a run's config, but {given} lies in no run.")
        checkpoint = given if is_checkpoint else folder.checkpoint_to_evaluate(options.ckpt_path)
        self.model = load_model(checkpoint, model).eval()
        if decoder := self.model.decoder:  # so that a fault in its files is met once, and before any audio is read
            decoder(np.zeros((1, len(self.model.phones) + 1), np.float32), self.model.alphabet)
        move_model(self.model, options.device)


def move_model(model: LightningModule, device: str | None) -> None:
    """Moves a model to the device of the flag `--device`."""
    try:
        model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"Cannot use the device {device!r}: {error}") from None


class ModelCLI(BatchwellCLI):
    """For commands that need the model and the datamodule, but no Trainer."""

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True)
        parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True)
        parser.add_argument("--trainer", type=Any, help=argparse.SUPPRESS)

    def instantiate_classes(self) -> None:
        self.config["trainer"] = None
        made = self.parser.instantiate_classes(self.config)
        self.model, self.datamodule = made["model"], made["data"]
