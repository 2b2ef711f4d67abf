"""The way of a batch: read and transformed on the host, then moved, enlarged and finished on the device."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from batchwell.batch import Batch
from batchwell.transforms.compose import Compose, Transform, require_batch
from batchwell.transforms.noise import Noise

CPU = torch.device("cpu")


class Steps(NamedTuple):
    """A datamodule's own transforms, which run around the user's.

    Attributes:
        before: On the host, before the user's `transforms`.
        after: On the host, after the user's `transforms` and `train_transforms`.
        decode: On the device, before the user's `device_transforms`. A step that has a method
            `sized_for(batch)` is shown the batch before the move, and the step that it returns runs
            in its place. That way it need not wait for the device to learn a size.
    """

    before: Sequence[Transform] = ()
    after: Sequence[Transform] = ()
    decode: Sequence[Transform] = ()


class Pipeline:
    """Every transform of one split. Each group has a noise key of its own, so adding a step disturbs no other group."""

    def __init__(
        self,
        steps: Steps,
        *,
        transforms: Sequence[Transform],
        train_transforms: Sequence[Transform],
        device_transforms: Sequence[Transform],
        seed: int,
        split: str,
    ) -> None:
        groups = {"before": steps.before, "transforms": transforms, "train": train_transforms, "after": steps.after}
        self.host = {name: Compose(group) for name, group in groups.items() if group}
        self.has_user_steps = bool(transforms or train_transforms)
        self.decode = list(steps.decode)
        self.device_transforms = Compose(device_transforms)
        self.key = (seed, split)

    def on_host(self, batch: Batch, epoch: int) -> Batch:
        """The part that a worker can do."""
        for name, group in self.host.items():
            batch = group(batch, Noise(batch["index"], (*self.key, epoch, name)))
            require_batch(batch, group.transforms[-1])
            if "index" not in batch:
                raise ValueError("A transform dropped the field 'index'. Keep it: return {**batch, name: value}.")
        return batch

    def on_device(self, batch: Batch, epoch: int, device: torch.device = CPU, *, pin: bool = False) -> Any:
        """The part that the main process does."""
        index = batch["index"]  # noise is drawn on the host, so it keeps the host's copy
        decode = [step.sized_for(batch) if hasattr(step, "sized_for") else step for step in self.decode]
        if device.type != "cpu" or pin:
            batch = _move(pinned(batch) if pin else batch, device)
        if decode:
            batch = Compose(decode)(batch, Noise(index, (*self.key, epoch, "decode")))
        if self.device_transforms.transforms:
            return self.device_transforms(batch, Noise(index, (*self.key, epoch, "device")))
        return batch


def pinned(batch: Batch) -> Batch:
    """The batch in page-locked memory; tensors that are there already stay."""
    return dict(apply_to_collection(batch, Tensor, Tensor.pin_memory))


def _move(batch: Batch, device: torch.device) -> Batch:
    if device.type != "cuda":
        return dict(apply_to_collection(batch, Tensor, Tensor.to, device))
    # On a stream of its own, the copy overlaps the kernels of the previous step.
    compute, copy = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copy):
        moved = apply_to_collection(batch, Tensor, Tensor.to, device, non_blocking=True)
    compute.wait_stream(copy)
    apply_to_collection(moved, Tensor, Tensor.record_stream, compute)
    return dict(moved)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
