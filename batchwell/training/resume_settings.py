"""Honouring the settings of a resumed run, over which Lightning would restore the checkpoint's."""

import logging
import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from torch.optim.lr_scheduler import LambdaLR

from batchwell.errors.changes import describe_changes
from batchwell.saving.plain import without_numpy
from batchwell.training.internals.counters import Counters
from batchwell.training.record import record_of

log = logging.getLogger(__name__)

_NO_SETTINGS = {"params", "param_names", "initial_lr", "fused", "foreach", "capturable"}
_SCHEDULE_STATE = {"last_epoch", "base_lrs", "lr_lambdas"}


class ResumeSettings(Callback):
    """Applies a changed optimizer setting, refuses another optimizer or schedule, and keeps a stopped run stopped.

    The reference models and `ResultsWriter` add it to the Trainer.
    """

    def __init__(self, trainer: Trainer) -> None:
        # Before a checkpoint is loaded, which replaces these.
        self._patience = {callback.state_key: callback.patience for callback in trainer.early_stopping_callbacks}
        self._saved_groups: list[dict[str, Any]] = []
        self._now: dict[str, Any] = {}
        self._changes: list[tuple[int, str, Any, Any]] = []

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and "loops" in checkpoint:
            _keep_finished(trainer, Counters(checkpoint["loops"]["fit_loop"]).num_finished)
        # For a checkpoint without a record. Only a scheduler's groups remember the rate that they started with.
        groups = [group for state in checkpoint.get("optimizer_states", ()) for group in state["param_groups"]]
        if all("initial_lr" in group for group in groups) or not checkpoint.get("lr_schedulers"):
            self._saved_groups = [
                _settings({**group, "lr": group.get("initial_lr", group.get("lr"))}) for group in groups
            ]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The optimizers are configured by now, and not yet restored.
        record, now = record_of(pl_module), _configuration(trainer)
        saved = record["optimizer"] or {**now, "groups": self._saved_groups or now["groups"]}
        if trainer.ckpt_path:
            self._changes = _changes(saved, now)
            self._keep_stopped(trainer)
        self._now = now

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path:
            for config in trainer.lr_scheduler_configs:
                _follow_new_formula(config.scheduler)
        groups = [(optimizer, row) for optimizer in trainer.optimizers for row in range(len(optimizer.param_groups))]
        for number, name, old, new in self._changes:
            optimizer, row = groups[number]
            group = optimizer.param_groups[row]
            # The rate keeps its place in the schedule.
            group[name] = group[name] / old * new if name == "lr" and old else new
            if name == "lr" and "initial_lr" in group:
                group["initial_lr"] = new
                for config in trainer.lr_scheduler_configs:
                    _set_base_rate(config.scheduler, optimizer, row, new)
        for name, old, new in dict.fromkeys((name, repr(old), repr(new)) for _, name, old, new in self._changes):
            log.warning("The optimizer continues with %s=%s in place of the checkpoint's %s.", name, new, old)
        record_of(pl_module)["optimizer"], self._changes = self._now, []

    def _keep_stopped(self, trainer: Trainer) -> None:
        for callback in trainer.early_stopping_callbacks:
            callback.patience = self._patience.get(callback.state_key, callback.patience)
            reason = callback.stopping_reason
            if reason == EarlyStoppingReason.PATIENCE_EXHAUSTED and callback.wait_count < callback.patience:
                callback.stopping_reason = EarlyStoppingReason.NOT_STOPPED
            elif reason != EarlyStoppingReason.NOT_STOPPED:
                log.warning("EarlyStopping has ended this run. To train on, raise its patience or remove it.")
                trainer.should_stop = True


def _keep_finished(trainer: Trainer, num_epochs: int) -> None:
    """A run that is past `max_epochs` ends at once, as one that is past `max_steps` does."""
    if trainer.max_epochs is not None and 0 <= trainer.max_epochs < num_epochs:
        log.warning(
            "Nothing is left to train: max_epochs is %d, and the run has had %d.", trainer.max_epochs, num_epochs
        )
        trainer.fit_loop.max_epochs = num_epochs


def _configuration(trainer: Trainer) -> dict[str, Any]:
    schedules = [
        {"class": type(config.scheduler).__name__, **_settings(config.scheduler.state_dict(), _SCHEDULE_STATE)}
        for config in trainer.lr_scheduler_configs
    ]
    groups = [_settings(group) for optimizer in trainer.optimizers for group in optimizer.param_groups]
    return {
        "optimizers": [type(each).__name__ for each in trainer.optimizers],
        "schedules": schedules,
        "groups": groups,
    }


def _settings(state: dict[str, Any], skipped: set[str] = _NO_SETTINGS) -> dict[str, Any]:
    settings = {}
    for name, value in without_numpy(dict(state)).items():
        value = sorted(value) if name == "milestones" else value
        items = value if isinstance(value, list | tuple) else [value]
        is_plain = all(type(item) in (bool, int, float, str) for item in items)
        if is_plain and name not in skipped and not name.startswith("_"):
            settings[name] = tuple(value) if isinstance(value, list) else value
    return settings


def _changes(saved: dict[str, Any], now: dict[str, Any]) -> list[tuple[int, str, Any, Any]]:
    """Each changed setting, with its parameter group and both values. A change that cannot be applied is refused."""
    if changes := describe_changes(_fixed_parts(saved), _fixed_parts(now)):
        raise ValueError(
            f"Cannot resume: {changes}. Restore the old setting, or start a new run from these weights, as "
            "load_from_checkpoint gives them."
        )
    return [
        (number, name, old[name], new[name])
        for number, (old, new) in enumerate(zip(saved["groups"], now["groups"], strict=True))
        for name in old.keys() & new.keys()
        if old[name] != new[name]
    ]


def _fixed_parts(configuration: dict[str, Any]) -> dict[str, Any]:
    return {
        "the optimizer": configuration["optimizers"],
        "the learning rate schedule": configuration["schedules"],
        "the number of parameter groups": len(configuration["groups"]),
    }


def _follow_new_formula(scheduler: object) -> None:
    """A `LambdaLR` keeps its function out of checkpoints, and would come to a changed one only at its next step."""
    if isinstance(scheduler, LambdaLR):
        parts = scheduler.optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas, scheduler.get_last_lr()
        for group, base, share, saved in zip(*parts, strict=False):
            if not math.isclose(rate := base * share(scheduler.last_epoch), saved):
                log.warning("The schedule has changed, and continues at lr=%.3g in place of %.3g.", rate, saved)
                group["lr"] = rate


def _set_base_rate(scheduler: Any, optimizer: Any, row: int, rate: float) -> None:
    if scheduler.optimizer is optimizer and hasattr(scheduler, "base_lrs"):
        scheduler._last_lr[row] = optimizer.param_groups[row]["lr"]
        scheduler.base_lrs[row] = rate
    for inner in getattr(scheduler, "_schedulers", ()):
        _set_base_rate(inner, optimizer, row, rate)
