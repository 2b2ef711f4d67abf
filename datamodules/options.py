"""The options that every datamodule takes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypedDict

import numpy as np

from batchwell.errors.arguments import one_of, whole_number
from batchwell.transforms.compose import Transform

Split = Literal["train", "val", "test", "predict"]

TRANSFORM_OPTIONS = ("transforms", "train_transforms", "device_transforms")
SPLITS: tuple[Split, ...] = ("train", "val", "test", "predict")
SPLITS_OF_STAGE: dict[str, tuple[Split, ...]] = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
}


class LoaderOptions(TypedDict, total=False):
    """The keyword arguments of `BaseDataModule`, for subclasses to forward.

    Args:
        batch_size: Examples per batch on each rank; by default the datamodule's own choice. With
            `max_frames`, it also limits the number of examples, and has no default.
        eval_batch_size: The same for validation, test and predict; by default `batch_size`.
        num_workers: Worker processes. They never change a batch, and only help when transforms are slow.
        seed: Decides the order and noise of training; by default that of `seed_everything`, else 0.
            Splits and evaluation data do not depend on it.
        drop_last: Whether training drops its last few batches rather than make them smaller.
        pin_memory: Whether batches go through page-locked memory; by default when training on CUDA.
        persistent_workers: Whether workers outlive an epoch.
        prefetch_factor: Batches that each worker prepares ahead.
        multiprocessing_context: How workers start; by default as is usual on the platform.
        train_subset: Train on a fixed random part of the training split: a count, or a share as a float.
        transforms: Steps for every split, on the host, on the compact batch.
        train_transforms: Further steps for training alone.
        device_transforms: Steps for every split, on the device, on the finished batch.
        cache_dir: Where derived files go; by default `BATCHWELL_CACHE`, else the user's cache folder.
    """

    batch_size: int | None
    eval_batch_size: int | None
    num_workers: int
    seed: int | None
    drop_last: bool
    pin_memory: bool | None
    persistent_workers: bool
    prefetch_factor: int | None
    multiprocessing_context: Literal["fork", "spawn", "forkserver"] | None
    train_subset: int | float | None
    transforms: list[Transform] | None
    train_transforms: list[Transform] | None
    device_transforms: list[Transform] | None
    cache_dir: str | Path | None


def splits_of(stage: str | None) -> tuple[Split, ...]:
    """The splits that a stage uses, or all of them."""
    return SPLITS if stage is None else SPLITS_OF_STAGE[one_of("The stage", stage, SPLITS_OF_STAGE)]


def only_loader_options(datamodule: object, options: LoaderOptions) -> LoaderOptions:
    """Returns `**loader`, unless it holds another name, which a parent class might take for an option of its own."""
    if unknown := sorted(options.keys() - LoaderOptions.__optional_keys__):
        raise TypeError(f"{type(datamodule).__name__} has no option {unknown[0]!r}.")
    return options


def count_or_share(name: str, value: int | float) -> int | float:
    """Returns a count, or a share if `value` is a float, as a plain number."""
    if not isinstance(value, float | np.floating):
        return whole_number(name, value)
    if not 0 < value <= 1:
        raise ValueError(f"{name} as a share must be above 0 and at most 1, but got {value}.")
    return float(value)


def transform_list(name: str, transforms: Sequence[Transform] | None) -> list[Transform]:
    """Returns the transforms of an option as a list."""
    if transforms is not None and not isinstance(transforms, list | tuple):
        raise TypeError(f"{name} takes a list of transforms, but got {transforms!r}. Put it in brackets.")
    return list(transforms or ())
