"""The state of training that Lightning's checkpoints leave out: generators, sums and earlier buffers."""

import math
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

from batchwell.training.generators import States, global_states, set_global_states

_SMALL_BUFFER = 2**16  # elements


def generator_states(trainer: Trainer) -> States:
    """The global generators, and those that the training loaders shuffle with."""
    of_loaders = [generator.get_state() for generator in _loaders_generators(trainer)]
    has_workers = [getattr(loader, "_iterator", None) is not None for loader in _validation_loaders(trainer)]
    return {**global_states(trainer.strategy.root_device), "loaders": of_loaders, "has workers": has_workers}


def set_generator_states(trainer: Trainer, states: States) -> None:
    """Puts back what `generator_states` gave."""
    for loader, had_workers in zip(_validation_loaders(trainer), states["has workers"], strict=False):
        if had_workers and loader._iterator is None:
            iter(loader)  # persistent workers draw their seed only when they start
    set_global_states(states, trainer.strategy.root_device)
    for generator, state in zip(_loaders_generators(trainer), states["loaders"], strict=False):
        generator.set_state(state)


def running_sums(trainer: Any) -> dict[str, Any]:
    """What `self.log` and the model's metrics have gathered in this epoch."""
    metrics = {
        name: {
            key: state.clone() if isinstance(state, Tensor) else list(state) for key, state in own.metric_state.items()
        }
        for name, own in trainer.lightning_module.named_modules()
        if isinstance(own, Metric) and own.update_called
    }
    return {"logged": trainer.fit_loop.epoch_loop._results.sums(), "metrics": metrics}


def set_running_sums(trainer: Any, sums: dict[str, Any]) -> None:
    """Puts back what `running_sums` gave, once it is on the device."""
    for name, metric in trainer.lightning_module.named_modules():
        if isinstance(metric, Metric) and name in sums["metrics"]:
            vars(metric).update(sums["metrics"][name], _update_count=1, _computed=None)
    trainer.fit_loop.epoch_loop._results.restore(sums["logged"], trainer)


def buffer_copies(trainer: Trainer) -> dict[str, Tensor]:
    """The model's buffers. Where only an interrupted step is replayed, the large ones are not worth the memory."""
    limit = math.inf if trainer.accumulate_grad_batches > 1 else _SMALL_BUFFER
    return {name: each.clone() for name, each in trainer.lightning_module.named_buffers() if each.numel() <= limit}


def _validation_loaders(trainer: Trainer) -> list[Any]:
    return getattr(trainer.fit_loop.epoch_loop.val_loop._combined_loader, "flattened", [])


def _loaders_generators(trainer: Trainer) -> list[torch.Generator]:
    loaders = getattr(trainer.fit_loop._combined_loader, "flattened", ())
    owners = (owner for loader in loaders for owner in (loader, getattr(loader, "sampler", None)))
    return [owner.generator for owner in owners if isinstance(getattr(owner, "generator", None), torch.Generator)]  # type: ignore[union-attr]
