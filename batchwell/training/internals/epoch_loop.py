"""Lightning's loop over an epoch's batches, made to know at every moment where a resume would continue."""

import logging
import warnings
from typing import Any

from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

from batchwell.training.internals.snapshots import buffer_copies, generator_states, running_sums, set_generator_states

log = logging.getLogger(__name__)


class EpochLoop(_TrainingEpochLoop):
    """A checkpoint can be saved in any hook, but a resume continues from the edge of a step or of a validation.

    Attributes:
        owed: What the latest batch has made due: its `validation`, the end of its `step`, and that of its `epoch`.
        held: The parts of the state as they were at that edge, where they may have changed since.
        pass_start: The generators as they were when the loader's pass was `opened`, and before its `first batch`.
        is_catching_up: Whether the next iteration is a resume's first, which only does what is owed.
        replays_pass: Whether the loader has yet to be brought to its position, by reading up to there.
    """

    trainer: Any
    owed: set[str]
    held: dict[str, Any]
    pass_start: dict[str, Any]
    is_catching_up = replays_pass = False

    def progress(self) -> dict[str, Any]:
        """This rank's state for a checkpoint."""
        present = {"owed": sorted(self.owed), "generators": generator_states(self.trainer)}
        return {**present, "sums": self.held.get("sums") or running_sums(self.trainer), **self.held}

    def hold(self, *, sums: bool) -> None:
        """Marks the present as the edge, unless an earlier one still counts."""
        if "generators" not in self.held:
            self.held |= {"owed": sorted(self.owed), "generators": generator_states(self.trainer)}
        if sums and "sums" not in self.held:
            self.held["sums"] = running_sums(self.trainer)

    def finish_validation(self) -> None:
        """Moves the edge past a validation. The sums stay held, since its metrics have not been reset yet."""
        self.owed.discard("validation")
        if not self._should_accumulate():
            self.held = {"sums": self.held["sums"]}

    def run(self, data_fetcher: _DataFetcher) -> None:
        super().run(data_fetcher)
        if self.batch_progress.is_last_batch:
            self.held = {}
        else:  # the hooks of an epoch's end are going to run, but a resume would continue this one
            self.hold(sums=True)

    def reset(self) -> None:
        with warnings.catch_warnings():
            if self.replays_pass:
                warnings.filterwarnings("ignore", ".*your dataloader is not resumable")
            super().reset()

    def on_run_start(self, data_fetcher: _DataFetcher) -> None:
        if self.replays_pass and self.pass_start:
            self._replay_pass(data_fetcher)
            super().on_run_start(data_fetcher)
        else:
            if self.replays_pass or self.trainer.current_epoch > 0:
                self.pass_start = {"opened": generator_states(self.trainer)}
            if self.replays_pass:
                iter(data_fetcher)  # Lightning has opened it before the generators were restored
            super().on_run_start(data_fetcher)
            self.pass_start["first batch"] = generator_states(self.trainer)
        self.replays_pass = False

    def advance(self, data_fetcher: _DataFetcher) -> None:
        if self.is_catching_up:
            return
        if self._accumulated_batches_reached():
            self.held = {}
            self.hold(sums=True)
            self.held["buffers"] = buffer_copies(self.trainer)
            stoppers = self.trainer.early_stopping_callbacks
            self.held["callbacks"] = {each.state_key: each.state_dict() for each in stoppers}
        super().advance(data_fetcher)

    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        was_catching_up, self.is_catching_up = self.is_catching_up, False
        if was_catching_up:
            self._skip_next_val = "validation" not in self.owed
        if not was_catching_up or "step" in self.owed:
            super().on_advance_end(data_fetcher)
        self._skip_next_val = False

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        # Lightning steps most schedulers as soon as a batch is done, and those on plateaus as the last thing it does.
        if not update_plateau_schedulers:
            self.owed |= {"validation", "step"} if interval == "step" else {"epoch"}
        elif interval == "step":
            self.owed -= {"validation", "step"}
        elif "epoch" in self.owed:
            self.owed.remove("epoch")
        else:
            return
        if interval == "step" and not self._should_accumulate():
            self.held = {}
        super().update_lr_schedulers(interval, update_plateau_schedulers)

    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        if is_due := super()._should_check_val_fx(data_fetcher):
            self.hold(sums=True)  # before its loader is opened, which may draw a seed
        return is_due

    def _save_loggers_on_train_batch_end(self) -> None:
        # This is the end of a step, just before Lightning looks at `received_sigterm`.
        super()._save_loggers_on_train_batch_end()
        self.trainer._signal_connector.answer()

    def _broadcast_sigterm_tensor(self) -> None:
        """`Signals.answer` takes its place. This one waits for the device, and notices only the first rank's signal."""

    def _replay_pass(self, data_fetcher: _DataFetcher) -> None:
        if self.batch_progress.is_last_batch:
            return
        present, count = generator_states(self.trainer), self.batch_progress.current.ready
        log.info("Reading past the %d batch(es) of this epoch that are done.", count)
        if self.trainer.current_epoch == 0:
            data_fetcher.combined_loader.reset()  # persistent workers draw a seed only when they start
        set_generator_states(self.trainer, self.pass_start["opened"])
        iter(data_fetcher)
        set_generator_states(self.trainer, self.pass_start["first batch"])
        for _ in range(count):
            next(data_fetcher)
        data_fetcher.fetched -= count  # Lightning adds them
        set_generator_states(self.trainer, present)


EpochLoop.__name__ = _TrainingEpochLoop.__name__  # profilers name their actions by it
