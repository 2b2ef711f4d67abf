"""The base class of every datamodule."""

import logging
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from batchwell.arguments import whole_number
from batchwell.batch import Batch
from batchwell.datamodules.loading.dataset import BatchDataset, Indices, check_dataset, example_lengths
from batchwell.datamodules.loading.fields import describe_fields
from batchwell.datamodules.loading.keys import Keys
from batchwell.datamodules.loading.loader import NO_OVERFIT_BATCHES, Loader
from batchwell.datamodules.loading.pipeline import Pipeline, Steps
from batchwell.datamodules.loading.plan import Batching, FixedSize, LengthBudget
from batchwell.datamodules.loading.sampler import PlanSampler, SharedState, evaluation_examples, training_examples
from batchwell.datamodules.options import (
    SPLITS,
    SPLITS_OF_STAGE,
    TRANSFORM_OPTIONS,
    Split,
    count_or_share,
    splits_of,
    transform_list,
)
from batchwell.datamodules.protocol import complete_protocol
from batchwell.datamodules.saved_options import SavesOptions
from batchwell.datamodules.storage.cache import digest
from batchwell.datamodules.storage.folders import cache_folder
from batchwell.devices import is_list_of_text
from batchwell.extras import import_extra
from batchwell.files import FileWatch
from batchwell.plain import to_plain
from batchwell.training.install import make_exact
from batchwell.training.internals.queries import tuned_options
from batchwell.transforms.compose import RandomTransform, Transform, describe_step

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_UNSET = ...  # unlike object(), it keeps its identity through pickling


class _SavedSpec(NamedTuple):
    """A checkpoint's `spec`, the model whose run brought it, and the attributes that applying it replaced."""

    spec: dict[str, Any]
    model: object
    replaced: dict[str, Any]


class _Opened(NamedTuple):
    """A dataset as `setup` opened it. An equal `version` means that its contents have not changed."""

    dataset: BatchDataset
    size: int
    watch: FileWatch
    version: object


class BaseDataModule(SavesOptions, ABC):
    """Turns datasets into loaders that repeat, resume and split over ranks exactly.

    A subclass implements `load_split`. The other hooks are optional: `prepare_split`, `steps`,
    `batching`, `describe`, `apply_saved_spec`, `resume_settings` and `draw`. `LoaderOptions` describes
    the arguments.
    """

    default_batch_size = 32
    max_frames: int | None = None  # a subclass sets it to batch by its datasets' `lengths`
    scored_fields: tuple[str, ...] = ()  # a transform that may change one of these is a departure
    compares_test_in_fit = False  # whether `fit` also opens the test split, to warn of examples that training shares

    def __init__(
        self,
        *,
        batch_size: int | None = None,
        eval_batch_size: int | None = None,
        num_workers: int = 0,
        seed: int | None = None,
        drop_last: bool = False,
        pin_memory: bool | None = None,
        persistent_workers: bool = False,
        prefetch_factor: int | None = None,
        multiprocessing_context: Literal["fork", "spawn", "forkserver"] | None = None,
        train_subset: int | float | None = None,
        transforms: list[Transform] | None = None,
        train_transforms: list[Transform] | None = None,
        device_transforms: list[Transform] | None = None,
        cache_dir: str | Path | None = None,
    ) -> None:
        self._shared = SharedState()
        super().__init__()
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        self.eval_batch_size = None if eval_batch_size is None else whole_number("eval_batch_size", eval_batch_size)
        self.num_workers = whole_number("num_workers", num_workers, 0)
        self.seed = None if seed is None else whole_number("seed", seed, 0)
        self.drop_last = drop_last
        self.pin_memory = pin_memory
        self.persistent_workers = persistent_workers
        self.prefetch_factor = None if prefetch_factor is None else whole_number("prefetch_factor", prefetch_factor)
        self.multiprocessing_context = multiprocessing_context
        self.train_subset = None if train_subset is None else count_or_share("train_subset", train_subset)
        self.transforms = transform_list("transforms", transforms)
        self.train_transforms = transform_list("train_transforms", train_transforms)
        self.device_transforms = transform_list("device_transforms", device_transforms)
        self.cache_dir = cache_folder(cache_dir)
        self.datasets: dict[Split, BatchDataset] = {}
        self._missing_splits: dict[Split, FileNotFoundError] = {}
        self._opened: dict[Split, _Opened] = {}
        self._spec: dict[str, Any] | None = None
        self._saved: _SavedSpec | None = None
        self._users_spec: dict[str, Any] | None = None
        self._limit_val_batches: int | float | None = None

    # What a subclass provides.

    def prepare_split(self, split: Split) -> None:
        """Downloads and caches what a split needs. It sets no attribute, and is quick the second time."""

    @abstractmethod
    def load_split(self, split: Split) -> BatchDataset | None:
        """Opens a split and writes nothing. None means that there is no such split by the user's choice."""

    def steps(self, split: Split) -> Steps:
        """The datamodule's own transforms."""
        return Steps()

    def batching(self, split: Split, batch_size: int | None) -> Batching:
        """How a split's examples are grouped."""
        if self.max_frames is None:
            return FixedSize(batch_size or self.default_batch_size)
        if (lengths := example_lengths(self.dataset(split))) is None:
            raise ValueError(
                f"max_frames={self.max_frames} batches by length, but {type(self.dataset(split)).__name__} has no "
                "lengths. Set its attribute lengths to each example's length, or leave max_frames at None."
            )
        if num_long := np.count_nonzero(lengths > self.max_frames):
            warnings.warn(
                f"{num_long} example(s) of the {split} split are longer than max_frames={self.max_frames} "
                f"(up to {lengths.max()}). Each goes alone, in a batch over the budget.",
                stacklevel=2,
            )
        return LengthBudget(lengths, self.max_frames, batch_size)

    def describe(self) -> dict[str, Any]:
        """The subclass's part of `spec`, in plain values, from whichever of `datasets` are open.

        Under `protocol` it gives the `dataset`'s name, whatever else decides a score, and `departures`:
        one sentence for each way in which the data is not the benchmark's own.
        """
        return {"protocol": {"dataset": type(self).__name__, "departures": ["This is not a published benchmark."]}}

    def apply_saved_spec(self, spec: dict[str, Any]) -> None:
        """Takes over a checkpoint's symbols and statistics, and may run several times.

        The attributes that it assigns are put back before the datamodule is set up for another model.
        """

    def adopt(self, spec: dict[str, Any]) -> None:
        """The earlier name of `apply_saved_spec`. Either can be overridden."""
        self.apply_saved_spec(spec)

    def resume_settings(self) -> dict[str, Any]:
        """What else decides the values in a training batch, as plain values. A resume in mid-epoch compares them."""
        return {}

    def draw(self, batch: Batch, figure: "Figure") -> None:
        """Draws a finished batch, which is on the CPU."""
        raise ValueError(f"{type(self).__name__} has no picture of a batch. Give it a draw method.")

    # What users and Lightning call.

    @property
    def trainer(self) -> Trainer | None:
        return self._shared.trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        self._shared.trainer = trainer

    def prepare_data(self) -> None:
        trainer = self._shared.running_trainer
        missing = self._for_each_split(trainer.state.fn if trainer else None, self.prepare_split)
        if trainer and trainer.state.fn == "fit" and self.compares_test_in_fit:
            with suppress(OSError, TypeError, ValueError):  # a fault of that split is for `test` to report
                self.prepare_split("test")
        if len(missing) == len(SPLITS):
            raise missing["train"]
        for split, error in missing.items():
            log.info("Cannot prepare the %s split: %s", split, error)

    def setup(self, stage: str | None = None) -> None:
        """Opens the splits of a stage (fit, validate, test or predict), or all that are there, as they are now."""
        trainer, saved = self._shared.running_trainer, self._undo_saved_spec()
        if (
            saved
            and saved.model is not None
            and (trainer.lightning_module is not saved.model if trainer else stage in (None, "fit"))
        ):
            saved = None
            # Its hook may have changed the datasets too.
            self._opened = {split: opened._replace(version=None) for split, opened in self._opened.items()}
        self._spec = None
        missing = self._for_each_split(stage, self._open_split)
        self._missing_splits |= missing
        if missing and not self.datasets:
            raise next(iter(missing.values()))
        for split, error in missing.items():
            log.warning("Leaving out the %s split: %s", split, error)
        if stage is not None:
            self.dataset(splits_of(stage)[0])
        if saved:
            self._apply_saved_spec(saved.spec, saved.model)
        elif self._users_spec is not None:
            self._apply_saved_spec(self._users_spec, None)
        if stage == "fit" and (trainer is None or trainer.is_global_zero):
            self._warn_of_shared_examples()
        if trainer:
            self._suit_trainer(trainer, stage)

    def teardown(self, stage: str) -> None:
        if self.trainer and self._limit_val_batches is not None:
            self.trainer.limit_val_batches, self._limit_val_batches = self._limit_val_batches, None

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """As Lightning's, but without a search for tensors in each string of a field such as `id`."""
        model = self.trainer.lightning_module if self.trainer else None
        if model is not None and is_overridden("transfer_batch_to_device", model):
            return model.transfer_batch_to_device(batch, device, dataloader_idx)
        if type(batch) is not dict:
            return move_data_to_device(batch, device)
        return {
            name: each if is_list_of_text(each) else move_data_to_device(each, device) for name, each in batch.items()
        }

    def dataset(self, split: Split) -> BatchDataset:
        """The dataset of a split that `setup` has opened."""
        if split in self._missing_splits:
            raise self._missing_splits[split]
        if split not in self.datasets:
            stage = next(stage for stage, splits in reversed(SPLITS_OF_STAGE.items()) if split in splits)
            raise ValueError(
                f"{type(self).__name__} has no {split} split. Check that its options give it one, "
                f"and that prepare_data() and setup({stage!r}) have run."
            )
        return self.datasets[split]

    @property
    def train_dataset(self) -> BatchDataset:
        return self.dataset("train")

    @property
    def val_dataset(self) -> BatchDataset:
        return self.dataset("val")

    @property
    def test_dataset(self) -> BatchDataset:
        return self.dataset("test")

    @property
    def predict_dataset(self) -> BatchDataset:
        return self.dataset("predict")

    @property
    def split_sizes(self) -> dict[Split, int]:
        """How many examples each open split has."""
        return {split: len(self._examples(split)) for split in self.datasets}

    def example_keys(self, split: Split) -> Keys | None:
        """The `example_keys` of the examples in a split, if its dataset has any. Those of training may be a sample."""
        dataset = self.dataset(split)
        return dataset.sample_keys(self._examples(split)) if split == "train" else dataset.example_keys

    def count_shared(self, split: Split, trained: Keys) -> int:
        """How many examples of a split are among those whose keys a training run recorded."""
        dataset = self.dataset(split)
        found = [np.isin(keys, trained) for keys in (dataset.example_keys, dataset.position_keys) if keys is not None]
        return int(np.any(found, axis=0).sum())

    @property
    def varies_by_epoch(self) -> bool:
        """Whether the user's transforms may give a training example other values in each epoch."""
        others = (*self.transforms, *self.device_transforms)
        return bool(self.train_transforms) or any(isinstance(step, RandomTransform) for step in others)

    def split_digest(self, split: Split) -> str:
        """A digest that tells which examples a split has, in any order if its dataset has `example_keys`."""
        keys = self.example_keys(split)
        return digest(str(self.dataset(split).fingerprint).encode() if keys is None else np.sort(keys))

    def is_loader_of(self, split: Split, loader: object) -> bool:
        """Whether a loader reads this datamodule's dataset of a split."""
        return isinstance(loader, Loader) and loader.dataset is self.datasets.get(split)

    def is_altered(self, split: Split) -> bool:
        """Whether an open dataset has been replaced or resized since `setup` opened it."""
        dataset, opened = self.dataset(split), self._opened.get(split)
        return opened is None or dataset is not opened.dataset or len(dataset) != opened.size

    @property
    def spec(self) -> dict[str, Any]:
        """The data in plain values: `fields`, `splits`, `protocol`, and the subclass's symbols and statistics."""
        if self._spec is None:
            if not self.datasets:
                raise ValueError("The data is not known yet. Call prepare_data() and setup(stage) first.")
            described = to_plain(self._hook_result("describe", dict, self.describe()), "describe()")
            split, dataset = next(iter(self.datasets.items()))
            fields = describe_fields(dataset, self._pipeline(split))
            self._spec = {"fields": fields, "splits": self.split_sizes, **described}
            self._spec |= complete_protocol(self, described)
        return self._spec

    def train_dataloader(self) -> Loader:
        return self.loader("train")

    def val_dataloader(self) -> Loader | list[Loader]:
        """The validation loader, or an empty list if all the data went to training."""
        is_left_out = "train" in self.datasets and "val" not in self.datasets | self._missing_splits
        return [] if is_left_out else self.loader("val")

    def test_dataloader(self) -> Loader:
        return self.loader("test")

    def predict_dataloader(self) -> Loader:
        return self.loader("predict")

    def loader(self, split: Split) -> Loader:
        """A new loader of a split."""
        batch_size = self.batch_size if split == "train" else self.eval_batch_size or self.batch_size
        sampler = PlanSampler(
            self._examples(split),
            self._hook_result("batching", Batching, self.batching(split, batch_size)),
            self._shared,
            split=split,
            seed=self._training_seed(),
            drop_last=self.drop_last,
        )
        workers = {
            "num_workers": self.num_workers,
            "persistent_workers": self.persistent_workers,
            "prefetch_factor": self.prefetch_factor,
            "multiprocessing_context": self.multiprocessing_context,
        }
        return Loader(
            self.dataset(split),
            sampler=sampler,
            pipeline=self._pipeline(split),
            pin=self.pin_memory,
            watch=self._opened[split].watch if split in self._opened else FileWatch([]),
            settings=self._loader_settings() if split == "train" else {},
            **(workers if self.num_workers else {}),
        )

    def set_epoch(self, epoch: int) -> None:
        """Names the epoch of the next pass over the training data, in a loop of your own."""
        self._shared.next_epoch = whole_number("epoch", epoch, 0)

    def plot(self, batch: Batch) -> "Figure":
        """A picture of a batch. It needs the `plot` extra."""
        if not isinstance(batch, dict):
            raise TypeError(f"plot takes a batch, which is a dict, but got a {type(batch).__name__}.")
        figure: Figure = import_extra("matplotlib.figure", "plot").Figure(layout="constrained")
        self.draw(move_data_to_device(batch, "cpu"), figure)
        return figure

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | ({"spec": self.spec} if self.datasets else {})
        if (trainer := self.trainer) and isinstance(trainer.train_dataloader, Loader):
            state["loader"] = trainer.train_dataloader.state_dict()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "spec" in state_dict:
            self.use_saved_spec(state_dict["spec"])

    def use_saved_spec(self, spec: dict[str, Any]) -> None:
        """Gives the data the symbols and statistics of a checkpoint's `spec`.

        If you call this, they stay. If a Trainer's run brought them, they stay as long as its model does.
        """
        trainer = self._shared.running_trainer
        self._users_spec = self._users_spec if trainer else spec
        self._undo_saved_spec()
        self._apply_saved_spec(spec, trainer.lightning_module if trainer else None)

    def _apply_saved_spec(self, spec: dict[str, Any], model: object) -> None:
        before = dict(vars(self))
        self.adopt(spec)
        replaced = {
            name: before.get(name, _UNSET) for name, now in vars(self).items() if before.get(name, _UNSET) is not now
        }
        self._saved, self._spec = _SavedSpec(spec, model, replaced), None

    def _undo_saved_spec(self) -> _SavedSpec | None:
        saved, self._saved = self._saved, None
        for name, value in saved.replaced.items() if saved else ():
            vars(self)[name] = value
            if value is _UNSET:
                del vars(self)[name]
        return saved

    def _open_split(self, split: Split) -> None:
        self._missing_splits.pop(split, None)
        held, earlier = self.datasets.get(split), self._opened.get(split)
        if held is not None and (earlier is None or held is not earlier.dataset):
            return  # the user has put a dataset of their own there
        self.datasets.pop(split, None)
        if (dataset := self.load_split(split)) is None:
            return
        check_dataset(dataset, f"{type(self).__name__}.load_split({split!r})")
        watch = FileWatch(dataset.watched_files)
        size, version = len(dataset), (watch.stamps or dataset.fingerprint or object(), dataset.memory_version)
        if earlier is not None and held is not None and (size, version) == (earlier.size, earlier.version):
            dataset = held  # with whatever the user has changed in it
        self._opened[split] = _Opened(dataset, size, watch, version)
        # In a fixed order, since `spec` describes the first: the split to predict may have no labels.
        opened = {**self.datasets, split: dataset}
        self.datasets = {name: opened[name] for name in SPLITS if name in opened}

    def _warn_of_shared_examples(self) -> None:
        scored = {split: self.datasets[split] for split in self.datasets.keys() & {"val"}}
        samples = {split: each.sample_keys(np.arange(len(each))) for split, each in scored.items()}
        with suppress(OSError, TypeError, ValueError):
            if self.compares_test_in_fit and (test := self.load_split("test")) is not None:
                scored["test"], samples["test"] = test, test.sample_keys(np.arange(len(test)))
        if any(keys is not None for keys in samples.values()) and (trained := self.example_keys("train")) is not None:
            for split, keys in samples.items():
                if keys is not None and (count := np.isin(keys, trained).sum()):
                    size = len(scored[split])
                    bound = "at least " if len(keys) < size or len(trained) < self.split_sizes["train"] else ""
                    log.warning("Training shares %s%d of the %d examples of the %s split.", bound, count, size, split)

    def _suit_trainer(self, trainer: Trainer, stage: str | None) -> None:
        if trainer.overfit_batches:  # type: ignore[attr-defined]
            raise ValueError(NO_OVERFIT_BATCHES)
        make_exact(trainer)
        if stage == "fit" and "val" not in self.datasets and self._limit_val_batches is None:
            # The one way to fit without validation that draws no warning from Lightning.
            self._limit_val_batches, trainer.limit_val_batches = trainer.limit_val_batches, 0
        if stage == "fit" and trainer.world_size > 1 and trainer.is_global_zero:
            sizes = self.batching("train", self.batch_size).settings
            if totals := [f"{name}={sizes[name]}" for name in ("batch_size", "max_frames") if sizes.get(name)]:
                log.warning(
                    "Each of the %d devices takes %s, so a step's batch is %d times that. To keep a recipe's batch, "
                    "divide it by %d or set the Trainer's devices to 1.",
                    *(trainer.world_size, " and ".join(totals), trainer.world_size, trainer.world_size),
                )
        for name in {"batch_size", "eval_batch_size"}.intersection(tuned_options(trainer)):
            setattr(self, name, getattr(self, name) or self.default_batch_size)  # the finder starts from a number

    def _for_each_split(self, stage: str | None, action: Callable[[Split], None]) -> dict[Split, FileNotFoundError]:
        # Without a stage, a split that is not there is an error only for whatever comes to need it.
        missing = {}
        for split in splits_of(stage):
            try:
                action(split)
            except FileNotFoundError as error:
                if stage:
                    raise
                missing[split] = error
        return missing

    def _hook_result(self, hook: str, kind: type, result: _Result) -> _Result:
        if not isinstance(result, kind):
            raise TypeError(f"{type(self).__name__}.{hook} must return a {kind.__name__}, but gave {result!r:.80}.")
        return result

    def _loader_settings(self) -> dict[str, Any]:
        steps = (step for option in TRANSFORM_OPTIONS for step in getattr(self, option))
        settings = self._hook_result("resume_settings", dict, self.resume_settings())
        return {"data settings": settings, "transforms": [describe_step(step) for step in steps]}

    def _training_seed(self) -> int:
        return int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.seed is None else self.seed

    def _examples(self, split: Split) -> Indices:
        dataset = self.dataset(split)
        return training_examples(dataset, self.train_subset) if split == "train" else evaluation_examples(dataset)

    def _pipeline(self, split: Split) -> Pipeline:
        return Pipeline(
            self._hook_result("steps", Steps, self.steps(split)),
            transforms=self.transforms,
            train_transforms=self.train_transforms if split == "train" else [],
            device_transforms=self.device_transforms,
            seed=self._training_seed() if split == "train" else 0,
            split="test" if split == "predict" else split,  # so that predictions are of the images that were scored
        )
