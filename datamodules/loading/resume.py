"""Exact resume. This is the one module that relies on Lightning's internals.

Lightning saves four counters (ready, started, processed, completed) for epochs, training batches and
validation batches. Left as they are, some checkpoints skip a validation, count an epoch twice or lose the
gradients of an unfinished accumulation window. So they are first brought to one of two states that Lightning
handles well: between two epochs, or between two optimizer steps of one epoch.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, GradientAccumulationScheduler, StochasticWeightAveraging

_STAGES = ("ready", "started", "processed", "completed")


def is_fitting_with(trainer: Trainer, loader: object) -> bool:
    """Whether `loader` is the very one that `trainer` trains on."""
    return trainer.state.fn == "fit" and trainer.train_dataloader is loader


def is_trainers_pass(trainer: Trainer) -> bool:
    """Whether the iterator that is being advanced is the training loop's, and not one of the user's beside it."""
    with _internals():
        combined: Any = trainer.fit_loop._combined_loader._iterator  # type: ignore[union-attr]
        return combined is not None and any(getattr(each, "gi_running", True) for each in combined.iterators)


def position(trainer: Trainer) -> tuple[int, int, int]:
    """The epoch, the first step still to take, and the step to stop at, which Lightning can overrun by one."""
    with _internals():
        first = trainer.fit_loop.epoch_loop.batch_progress.current.processed  # type: ignore[attr-defined]
    return trainer.current_epoch, first, int(trainer.num_training_batches)


def accumulation(trainer: Trainer, epoch: int) -> int:
    """The number of batches in each optimizer step of an epoch."""
    schedulers = (each for each in _callbacks(trainer) if isinstance(each, GradientAccumulationScheduler))
    return next((each.get_accumulate_grad_batches(epoch) for each in schedulers), trainer.accumulate_grad_batches)


def catch_up_callbacks(trainer: Trainer) -> None:
    """Lightning skips `on_train_epoch_start` when it resumes in mid-epoch, but two of its callbacks rely on it."""
    with _internals():
        was_skipped = trainer.fit_loop.restarted_mid_epoch
    for callback in _callbacks(trainer):
        if was_skipped and isinstance(callback, GradientAccumulationScheduler | StochasticWeightAveraging):
            callback.on_train_epoch_start(trainer, trainer.lightning_module)


def tuned_options(trainer: Trainer) -> list[str]:
    """The options that a batch size finder is going to scale."""
    with _internals():
        return [each._batch_arg_name for each in _callbacks(trainer) if isinstance(each, BatchSizeFinder)]


def repair_checkpoint(trainer: Trainer, saved: dict[str, Any], current: dict[str, Any], num_batches: int) -> None:
    """Repairs the checkpoint that `trainer` is loading, before Lightning reads its counters."""
    with _internals():
        if loops := trainer._checkpoint_connector._loaded_checkpoint.get("loops"):
            _repair(trainer, loops["fit_loop"], saved, current, num_batches)


def repair_trainer(trainer: Trainer, saved: dict[str, Any], current: dict[str, Any], num_batches: int) -> None:
    """Repairs the restored counters.

    This changes nothing after `repair_checkpoint`. Both are needed, since Lightning skips the datamodule's
    hook when its class has another name, and the loader's when the loader was made early.
    """
    with _internals():
        loop = trainer.fit_loop.state_dict()
        _repair(trainer, loop, saved, current, num_batches)
        trainer.fit_loop.load_state_dict(loop)


def _repair(
    trainer: Trainer, loop: dict[str, Any], saved: dict[str, Any], current: dict[str, Any], num_batches: int
) -> None:
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    validation = loop["epoch_loop.val_loop.batch_progress"]
    num_epochs, done = epochs["current"]["started"], batches["current"]["processed"]
    ended = batches["is_last_batch"] and batches["current"]["ready"] == done
    closed = num_epochs == epochs["current"]["processed"] and (ended or done == 0)
    lost = 0 if ended else done % saved["accumulate_grad_batches"]
    if not ended and done > lost:
        current = {**current, "accumulate_grad_batches": accumulation(trainer, num_epochs - 1)}
        _require_same(saved, current, num_epochs - 1, done)
    in_last_hook = batches["current"]["completed"] < done
    in_validation = validation["total"]["ready"] > validation["total"]["completed"]

    # An epoch that max_steps cut short is counted as finished, and is opened again here.
    finished = num_epochs if closed else num_epochs - 1
    for part in ("current", "total"):
        epochs[part].update(ready=num_epochs, started=num_epochs, processed=finished, completed=finished)

    # Gradients are not saved, so an unfinished accumulation window is replayed. At an epoch's end the number
    # of batches may have changed, with the world size for one.
    _set(batches["total"], batches["total"]["processed"] - lost)
    _set(batches["current"], 0 if closed else _limited(num_batches, trainer) if ended else done - lost)
    batches["is_last_batch"] = ended and not closed

    # Lightning runs a validation again, from its start, if one batch of it looks unfinished.
    _set(validation["current"], 0)
    _set(validation["total"], 0)
    validation["is_last_batch"] = False
    if (in_last_hook or in_validation) and not lost and not closed:
        validation["total"].update(ready=1, started=1)
    if in_last_hook and not lost:
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1


def _require_same(saved: dict[str, Any], current: dict[str, Any], epoch: int, done: int) -> None:
    # A checkpoint may be older than a data setting, or than the record of the transforms.
    saved, current = dict(saved), dict(current)
    old_data, new_data = (side.pop("data settings", {}) for side in (saved, current))
    for name in old_data.keys() & new_data.keys():
        saved[name], current[name] = old_data[name], new_data[name]
    old_steps, new_steps = (side.pop("transforms", None) for side in (saved, current))
    changes = [
        f"{name} was {saved.get(name)} and is now {current.get(name)}"
        for name in {**saved, **current}
        if saved.get(name) != current.get(name)
    ]
    if changes:
        raise ValueError(
            f"Cannot resume after batch {done} of epoch {epoch}: {'; '.join(changes)}. The rest of the epoch would "
            "not be the same. Restore the old settings, or resume from a checkpoint saved at an epoch's end."
        )
    if old_steps not in (None, new_steps):
        warnings.warn(f"This resume is inexact: the transforms were {old_steps} and are now {new_steps}.", stacklevel=1)


def _callbacks(trainer: Trainer) -> list[Callback]:
    return list(trainer.callbacks)  # type: ignore[attr-defined]


def _set(counters: dict[str, int], value: int) -> None:
    if counters.keys() != set(_STAGES):
        raise KeyError(f"counters {sorted(counters)}")
    counters.update(dict.fromkeys(_STAGES, value))


def _limited(num_batches: int, trainer: Trainer) -> int:
    limit = trainer.limit_train_batches
    return min(num_batches, limit) if isinstance(limit, int) else int(num_batches * limit)


@contextmanager
def _internals() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError) as error:
        raise RuntimeError(
            f"The training loop of Lightning {lightning.__version__} is not as batchwell expects ({error!r}), so the "
            "position in the data cannot be trusted. Install lightning 2.6, which it is tested with."
        ) from error
