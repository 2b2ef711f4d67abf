"""The base class of every datamodule."""

import logging
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningDataModule, Trainer

from batchwell.arguments import one_of, whole_number
from batchwell.batch import Batch
from batchwell.datamodules.loading import resume
from batchwell.datamodules.loading.dataset import BatchDataset, Indices
from batchwell.datamodules.loading.fields import describe_fields
from batchwell.datamodules.loading.loader import NO_OVERFIT_BATCHES, Loader
from batchwell.datamodules.loading.pipeline import Pipeline, Steps
from batchwell.datamodules.loading.plan import Batching, FixedSize, LengthBudget
from batchwell.datamodules.loading.sampler import PlanSampler, SharedState, evaluation_examples, training_examples
from batchwell.datamodules.options import Split, count_or_share, transform_list
from batchwell.datamodules.storage.folders import cache_folder
from batchwell.extras import import_extra
from batchwell.transforms.compose import Transform, step_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

_SPLITS: tuple[Split, ...] = ("train", "val", "test", "predict")
_SPLITS_OF_STAGE: dict[str, tuple[Split, ...]] = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
}


class BaseDataModule(LightningDataModule, ABC):
    """Turns datasets into loaders that repeat, resume and split over ranks exactly.

    A subclass implements `load_split`. The other hooks are optional: `prepare_split`, `steps`,
    `batching`, `describe`, `adopt` and `draw`. `LoaderOptions` describes the arguments.
    """

    default_batch_size = 32
    max_frames: int | None = None  # a subclass sets it to batch by its datasets' `lengths`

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
        self._spec: dict[str, Any] | None = None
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
        lengths = self.dataset(split).lengths
        if self.max_frames is None or lengths is None:
            return FixedSize(batch_size or self.default_batch_size)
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

    def adopt(self, spec: dict[str, Any]) -> None:
        """Takes over a checkpoint's symbols and statistics. It runs after `setup`, and may run twice."""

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
        if len(missing) == len(_SPLITS):
            raise missing[0]

    def setup(self, stage: str | None = None) -> None:
        """Opens the splits of a stage (fit, validate, test or predict), or all that are there."""

        def load(split: Split) -> None:
            if split not in self.datasets and (dataset := self.load_split(split)) is not None:
                self.datasets[split] = dataset

        self._spec = None
        missing = self._for_each_split(stage, load)
        if missing and not self.datasets:
            raise missing[0]
        if stage is not None:
            self.dataset(_SPLITS_OF_STAGE[stage][0])
        if trainer := self._shared.running_trainer:
            if trainer.overfit_batches:  # type: ignore[attr-defined]
                raise ValueError(NO_OVERFIT_BATCHES)
            if stage == "fit" and "val" not in self.datasets:
                # The one way to fit without validation that draws no warning from Lightning.
                self._limit_val_batches, trainer.limit_val_batches = trainer.limit_val_batches, 0

    def teardown(self, stage: str) -> None:
        if self.trainer and self._limit_val_batches is not None:
            self.trainer.limit_val_batches, self._limit_val_batches = self._limit_val_batches, None

    def dataset(self, split: Split) -> BatchDataset:
        """The dataset of a split that `setup` has opened."""
        if split not in self.datasets:
            stage = next(stage for stage, splits in reversed(_SPLITS_OF_STAGE.items()) if split in splits)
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
        """How many examples each open split serves."""
        return {split: len(self._examples(split)) for split in self.datasets}

    @property
    def spec(self) -> dict[str, Any]:
        """The data in plain values: `fields`, `splits`, `protocol`, and the subclass's symbols and statistics."""
        if self._spec is None:
            if not self.datasets:
                raise ValueError("The data is not known yet. Call prepare_data() and setup(stage) first.")
            described = self.describe()
            protocol = {"departures": [], **described.get("protocol", {})}
            protocol["benchmark"] = not protocol["departures"]
            if self.train_subset is not None:
                protocol["train_subset"] = self.train_subset
            for option in ("transforms", "train_transforms", "device_transforms"):
                if steps := getattr(self, option):
                    protocol[option] = [step_name(step) for step in steps]
            self._spec = {"fields": self._fields(), "splits": self.split_sizes, **described, "protocol": protocol}
        return self._spec

    def train_dataloader(self) -> Loader:
        return self.loader("train")

    def val_dataloader(self) -> Loader | list[Loader]:
        """The validation loader, or an empty list if all the data went to training."""
        return [] if "train" in self.datasets and "val" not in self.datasets else self.loader("val")

    def test_dataloader(self) -> Loader:
        return self.loader("test")

    def predict_dataloader(self) -> Loader:
        return self.loader("predict")

    def loader(self, split: Split) -> Loader:
        """A new loader of a split."""
        batch_size = self.batch_size if split == "train" else self.eval_batch_size or self.batch_size
        sampler = PlanSampler(
            self._examples(split),
            self.batching(split, batch_size),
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
        pipeline = self._pipeline(split, self.device_transforms)
        options = workers if self.num_workers else {}
        return Loader(self.dataset(split), sampler=sampler, pipeline=pipeline, pin=self.pin_memory, **options)

    def set_epoch(self, epoch: int) -> None:
        """Names the epoch of the next pass over the training data, in a loop of your own."""
        self._shared.next_epoch = whole_number("epoch", epoch, 0)

    def plot(self, batch: Batch) -> "Figure":
        """A picture of a batch. It needs the `plot` extra."""
        figure: Figure = import_extra("matplotlib.figure", "plot").Figure(layout="constrained")
        self.draw(move_data_to_device(batch, "cpu"), figure)
        return figure

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"spec": self.spec} if self.datasets else {}
        if (trainer := self.trainer) and isinstance(trainer.train_dataloader, Loader):
            state["loader"] = trainer.train_dataloader.state_dict()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "spec" in state_dict:
            self.use_saved_spec(state_dict["spec"])
        if (trainer := self._shared.running_trainer) and trainer.state.fn == "fit" and "loader" in state_dict:
            loader = self.loader("train")
            resume.repair_checkpoint(trainer, state_dict["loader"], loader.state_dict(), len(loader))

    def use_saved_spec(self, spec: dict[str, Any]) -> None:
        """Serves the data with the symbols and statistics of a checkpoint's `spec`."""
        self.adopt(spec)
        self._spec = None

    def _for_each_split(self, stage: str | None, action: Callable[[Split], None]) -> list[FileNotFoundError]:
        if stage is not None:
            one_of("The stage", stage, _SPLITS_OF_STAGE)
        # Without a stage, a split that is not there is an error only for the stage that comes to need it.
        missing = []
        for split in _SPLITS_OF_STAGE[stage] if stage else _SPLITS:
            try:
                action(split)
            except FileNotFoundError as error:
                if stage:
                    raise
                missing.append(error)
                log.info("Leaving out the %s split: %s", split, error)
        return missing

    def _training_seed(self) -> int:
        return int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.seed is None else self.seed

    def _examples(self, split: Split) -> Indices:
        dataset = self.dataset(split)
        return training_examples(dataset, self.train_subset) if split == "train" else evaluation_examples(dataset)

    def _pipeline(self, split: Split, device_transforms: list[Transform]) -> Pipeline:
        return Pipeline(
            self.steps(split),
            transforms=self.transforms,
            train_transforms=self.train_transforms if split == "train" else [],
            device_transforms=device_transforms,
            seed=self._training_seed() if split == "train" else 0,
            split="test" if split == "predict" else split,  # so that predictions are of the images that were scored
        )

    def _fields(self) -> dict[str, dict[str, Any]]:
        split, dataset = next(iter(self.datasets.items()))
        # The last device transform may make something other than a batch; its input is described then.
        whole, all_but_last = self.device_transforms, self.device_transforms[:-1]
        return describe_fields(dataset, self._pipeline(split, whole)) or describe_fields(
            dataset, self._pipeline(split, all_but_last)
        )
