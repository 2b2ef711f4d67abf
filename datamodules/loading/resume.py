"""Exact resume. This is the one module that relies on Lightning's internals.

Lightning saves four counters (ready, started, processed, completed) for epochs, training batches and
validation batches. Left as they are, some checkpoints skip a validation, count an epoch twice or lose the
gradients of an unfinished accumulation window. So they are first brought to one of two states that Lightning
handles well: between two epochs, or between two optimizer steps of one epoch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning
from lightning.pytorch import Trainer

_STAGES = ("ready", "started", "processed", "completed")


def is_fitting_with(trainer: Trainer, loader: object) -> bool:
    """Whether `loader` is the very one that `trainer` trains on."""
    return trainer.state.fn == "fit" and trainer.train_dataloader is loader


def position(trainer: Trainer) -> tuple[int, int, int]:
    """The epoch, the first step still to take, and the step to stop at, which Lightning can overrun by one."""
    with _internals():
        first = trainer.fit_loop.epoch_loop.batch_progress.current.processed  # type: ignore[attr-defined]
    return trainer.current_epoch, first, int(trainer.num_training_batches)


def repair_checkpoint(trainer: Trainer, saved: dict[str, Any], current: dict[str, Any], num_batches: int) -> None:
    """Repairs the checkpoint that `trainer` is loading, before Lightning reads its counters."""
    with _internals():
        if loops := trainer._checkpoint_connector._loaded_checkpoint.get("loops"):
            _repair(loops["fit_loop"], saved, current, _limited(num_batches, trainer))


def repair_trainer(trainer: Trainer, saved: dict[str, Any], current: dict[str, Any], num_batches: int) -> None:
    """Repairs the restored counters.

    This changes nothing after `repair_checkpoint`. Both are needed, since Lightning skips the datamodule's
    hook when its class has another name, and the loader's when the loader was made early.
    """
    with _internals():
        loop = trainer.fit_loop.state_dict()
        _repair(loop, saved, current, _limited(num_batches, trainer))
        trainer.fit_loop.load_state_dict(loop)


def _repair(loop: dict[str, Any], saved: dict[str, Any], current: dict[str, Any], num_batches: int) -> None:
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    validation = loop["epoch_loop.val_loop.batch_progress"]
    num_epochs, done = epochs["current"]["started"], batches["current"]["processed"]
    ended = batches["is_last_batch"] and batches["current"]["ready"] == done
    closed = num_epochs == epochs["current"]["processed"] and (ended or done == 0)
    lost = 0 if ended else done % saved["accumulate_grad_batches"]
    if not ended and done > lost:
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
    _set(batches["current"], 0 if closed else num_batches if ended else done - lost)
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
    changes = [
        f"{name} was {saved.get(name)} and is now {current.get(name)}"
        for name in {**saved, **current}
        if saved.get(name) != current.get(name)
    ]
    if changes:
        raise ValueError(
            f"Cannot resume after batch {done} of epoch {epoch}: {'; '.join(changes)}. Examples would be repeated "
            "or skipped. Restore the old settings, or resume from a checkpoint saved at an epoch's end."
        )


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
