"""The commands `fit`, `validate`, `test` and `predict`."""

import logging
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jsonargparse import ActionYesNo
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from batchwell.callbacks.checkpoints import BestCheckpoint, LastCheckpoint
from batchwell.callbacks.exact_resume import ExactResume
from batchwell.callbacks.pictures import PictureWriter
from batchwell.callbacks.predictions import PredictionWriter
from batchwell.callbacks.progress import CalmProgressBar
from batchwell.callbacks.results import ResultsWriter
from batchwell.commands.parsing import BatchwellCLI, split_configs
from batchwell.commands.run_folder import RunFolder
from batchwell.files import write_whole

log = logging.getLogger(__name__)

_FLAGS_OF_ONE_CALL = ("ckpt_path", "overwrite", "weights_only")


def main(command: str, args: Sequence[str]) -> None:
    """Runs one of the Trainer's four jobs in a run folder."""
    configs, flags = split_configs(args)
    folder = RunFolder.from_arguments(command, configs, flags)
    try:
        RunCLI(command, configs if command == "fit" else folder.evaluation_configs(configs), flags, folder).run()
    except SIGTERMException:  # Lightning would exit with 0, which a scheduler takes for success
        log.warning("Stopped by SIGTERM.%s", " --ckpt_path last carries on." if command == "fit" else "")
        raise SystemExit(128 + signal.SIGTERM) from None


class RunCLI(BatchwellCLI):
    """Adds the run folder, its logger and its callbacks to what the config asks for."""

    def __init__(self, command: str, configs: Sequence[Path], flags: Sequence[str], folder: RunFolder) -> None:
        self.folder = folder
        super().__init__(command, configs, flags)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        default = "to start afresh" if self.command == "fit" else "last"
        parser.add_argument("--ckpt_path", type=str | None, help=f"last, best or a path; by default {default}.")
        parser.add_argument("--weights_only", type=bool, default=True, help="Refuse checkpoints that could run code.")
        if self.command == "fit":
            parser.add_argument("--overwrite", action=ActionYesNo, nargs="?", help="Replace the folder's earlier run.")

    def before_instantiate_classes(self) -> None:
        config = self.config
        config.trainer.default_root_dir = str(self.folder.path)
        if self.command == "fit":
            may_write = config.overwrite or config.trainer.fast_dev_run  # a trial saves nothing
            self.checkpoint = self.folder.checkpoint_to_resume(config.ckpt_path, may_write)
        else:
            self.checkpoint = self.folder.checkpoint_to_evaluate(config.ckpt_path)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        options = self.config_init.trainer
        given = options.callbacks if isinstance(options.callbacks, list) else list(filter(None, [options.callbacks]))
        given_types = {type(callback) for callback in given}
        callbacks = [*given, *(callback for callback in self._callbacks() if type(callback) not in given_types)]
        if options.enable_progress_bar is not False and not any(isinstance(each, ProgressBar) for each in given):
            callbacks.insert(0, CalmProgressBar())  # first, so that it closes before the scores are printed
        if options.logger in (None, True):
            kwargs["logger"] = CSVLogger(self.folder.path, name="logs") if self.command == "fit" else False
        return super().instantiate_trainer(callbacks=callbacks, **kwargs)

    def run(self) -> None:
        """Runs the command."""
        extra = {"predict": {"return_predictions": False}, "fit": {}}.get(self.command, {"verbose": False})
        getattr(self.trainer, self.command)(
            self.model,
            datamodule=self.datamodule,
            ckpt_path=self.checkpoint,
            weights_only=self.config.weights_only,
            **extra,
        )

    def _callbacks(self) -> list[Callback]:
        options = self.config.trainer
        callbacks: list[Callback] = [ExactResume(), _StopEvaluationOnSigterm()]
        if options.enable_checkpointing is not False:
            callbacks += [BestCheckpoint(), LastCheckpoint(self.config.checkpoint_every_n_steps)]
        if options.fast_dev_run:
            return callbacks
        callbacks += [ResultsWriter(), PictureWriter(), PredictionWriter()]
        if self.command == "fit":
            config = self.config.clone()
            for flag in _FLAGS_OF_ONE_CALL:
                config.pop(flag)
            text = self.parser.dump(config, skip_none=False, skip_validation=True)
            callbacks.append(
                _OpenRun(self.folder, text, clear=self.config.overwrite and not self.folder.owns(self.checkpoint))
            )
        return callbacks


class _OpenRun(Callback):
    """Touches the folder only when training starts, so that a mistake found before then loses nothing."""

    def __init__(self, folder: RunFolder, config_text: str, *, clear: bool) -> None:
        self.folder = folder
        self.config_text = config_text
        self.clear = clear

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            if self.clear:
                self.folder.clear()
            with write_whole(self.folder.config) as path:
                path.write_text(self.config_text, encoding="utf-8")


class _StopEvaluationOnSigterm(Callback):
    """Lightning notes the signal, but only its training loop acts on it."""

    def on_test_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if trainer.received_sigterm and trainer.state.fn != "fit":
            raise SIGTERMException

    on_validation_batch_end = on_predict_batch_end = on_test_batch_end
