"""Putting a split's loader together from a datamodule's hooks and options."""

import os
from collections.abc import Callable
from typing import Any

from batchwell.datamodules.loading.dataset import Indices
from batchwell.datamodules.loading.loader import Loader
from batchwell.datamodules.loading.pipeline import Pipeline, Steps
from batchwell.datamodules.loading.plan import Batching
from batchwell.datamodules.loading.sampler import PlanSampler, SharedState, evaluation_examples, training_examples
from batchwell.datamodules.options import TRANSFORM_OPTIONS, Split
from batchwell.errors.hooks import hook_result
from batchwell.transforms.compose import describe_step

_WORKER_OPTIONS = ("num_workers", "persistent_workers", "prefetch_factor", "multiprocessing_context")


def make_loader(data: Any, split: Split, shared: SharedState, before_pass: Callable[[], None]) -> Loader:
    """A new loader of an open split."""
    dataset = data.dataset(split)
    if dataset.unusable_reason:
        raise ValueError(dataset.unusable_reason)
    batch_size = data.batch_size if split == "train" else data.eval_batch_size or data.batch_size
    sampler = PlanSampler(
        examples_of(data, split),
        hook_result(data, "batching", Batching, data.batching(split, batch_size)),
        shared,
        split=split,
        seed=_training_seed(data),
        drop_last=data.drop_last,
    )
    workers = {name: getattr(data, name) for name in _WORKER_OPTIONS} if data.num_workers else {}
    return Loader(
        dataset,
        sampler=sampler,
        pipeline=make_pipeline(data, split),
        pin=data.pin_memory,
        before_pass=before_pass,
        settings=_resume_settings(data) if split == "train" else {},
        **workers,
    )


def examples_of(data: Any, split: Split) -> Indices:
    """The indices that a split's loader serves."""
    dataset = data.dataset(split)
    return training_examples(dataset, data.train_subset) if split == "train" else evaluation_examples(dataset)


def make_pipeline(data: Any, split: Split) -> Pipeline:
    """The datamodule's own steps around the user's."""
    return Pipeline(
        hook_result(data, "steps", Steps, data.steps(split)),
        transforms=data.transforms,
        train_transforms=data.train_transforms if split == "train" else [],
        device_transforms=data.device_transforms,
        seed=_training_seed(data) if split == "train" else 0,
        split="test" if split == "predict" else split,  # so that predictions are of the images that were scored
    )


def _resume_settings(data: Any) -> dict[str, Any]:
    steps = (step for option in TRANSFORM_OPTIONS for step in getattr(data, option))
    settings = hook_result(data, "resume_settings", dict, data.resume_settings())
    return {"data settings": settings, "transforms": [describe_step(step) for step in steps]}


def _training_seed(data: Any) -> int:
    return int(os.environ.get("PL_GLOBAL_SEED", 0)) if data.seed is None else data.seed
