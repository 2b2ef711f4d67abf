"""The loader, which yields finished batches to a Trainer and to a plain loop alike."""

import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, Dataset

from batchwell.batch import Batch
from batchwell.datamodules.loading import resume
from batchwell.datamodules.loading.dataset import BatchDataset
from batchwell.datamodules.loading.pipeline import CPU, Pipeline, pinned
from batchwell.datamodules.loading.reading import read_ahead, read_together
from batchwell.datamodules.loading.sampler import PlanSampler, Request

NO_OVERFIT_BATCHES = (
    "overfit_batches replaces the sampler, which batchwell's loaders cannot do without. "
    "Set the datamodule's train_subset instead, to train on the same few examples in every epoch."
)


class Loader(DataLoader[Any]):
    """Serves one split. It stores no position: while a Trainer fits with it, it asks that Trainer.

    Lightning builds a prediction loader anew from these arguments, so nothing may be set on it afterwards.
    """

    dataset: BatchDataset
    sampler: PlanSampler

    def __init__(
        self, dataset: BatchDataset, *, sampler: PlanSampler, pipeline: Pipeline, pin: bool | None, **options: Any
    ) -> None:
        if not isinstance(sampler, PlanSampler):
            raise ValueError(NO_OVERFIT_BATCHES)
        options["batch_size"] = None
        super().__init__(dataset, sampler=sampler, **options)
        self.pipeline = pipeline
        self.pin = pin

    def set_epoch(self, epoch: int) -> None:
        """Names the epoch of the next pass, in a loop of your own."""
        self.sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # As a generator, this runs at the first next(), by when Lightning has settled its counters.
        fitting, trainer = self._fitting_trainer(), self.sampler.shared.running_trainer
        requests = self.sampler.requests(*resume.position(fitting)) if fitting else iter(self.sampler)
        device = trainer.strategy.root_device if trainer else CPU
        pin = device.type == "cuda" if self.pin is None else self.pin and torch.cuda.is_available()
        for epoch, batch in self._host_batches(requests, device, pin):
            yield self.pipeline.on_device(batch, epoch, device, pin=pin)

    def state_dict(self) -> dict[str, Any]:
        """What must stay the same for a resume in mid-epoch. It holds no position."""
        trainer = self.sampler.shared.trainer
        return {
            **self.sampler.settings,
            "accumulate_grad_batches": trainer.accumulate_grad_batches if trainer else 1,
            "data": f"{len(self.dataset)} examples {self.dataset.fingerprint}".strip(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if trainer := self._fitting_trainer():
            resume.repair_trainer(trainer, state_dict, self.state_dict(), len(self))
        else:
            warnings.warn(
                "This resume is inexact: the loader cannot see the Trainer, so an unfinished epoch starts over. "
                "For an exact one, call trainer.fit(model, datamodule) instead of passing loaders.",
                stacklevel=2,
            )

    def _fitting_trainer(self) -> Trainer | None:
        trainer = self.sampler.shared.running_trainer
        return trainer if trainer and resume.is_fitting_with(trainer, self) else None

    def _host_batches(
        self, requests: Iterator[Request], device: torch.device, pin: bool
    ) -> Iterator[tuple[int, Batch]]:
        if self.num_workers:
            workers = self._workers
            workers.pin_memory = pin
            workers.sampler.requests = requests  # type: ignore[attr-defined]
            for result in workers:
                if isinstance(result, Exception):
                    raise result
                yield result
            return

        # A user's transform must see the true batch, and on this thread: one that forks the global generator would
        # race with the model.
        transform_while_reading = not self.pipeline.host or (
            self.dataset.read_together and not self.pipeline.has_user_steps
        )

        def read(request: Request) -> tuple[int, Batch]:
            batch = self.dataset.batch(request.indices)
            if not transform_while_reading:
                return request.epoch, batch
            batch = self.pipeline.on_host(batch, request.epoch)
            if pin and device.type == "cuda":
                with torch.cuda.device(device):  # a new thread starts on device 0
                    batch = pinned(batch)
            return request.epoch, batch

        if self.dataset.read_ahead:
            batches = read_ahead(read, requests, self.dataset.read_ahead)
        else:
            batches = read_together(read, requests, self.dataset.read_together)
        for epoch, batch in batches:
            yield epoch, batch if transform_while_reading else self.pipeline.on_host(batch, epoch)

    @cached_property
    def _workers(self) -> DataLoader[Any]:
        return DataLoader(
            _HostStage(self.dataset, self.pipeline),
            batch_size=None,
            sampler=_Relay(),
            collate_fn=_unchanged,
            num_workers=self.num_workers,
            persistent_workers=self.persistent_workers,
            prefetch_factor=self.prefetch_factor,
            multiprocessing_context=self.multiprocessing_context,
            worker_init_fn=self.worker_init_fn,
            # Without a generator of its own, starting the workers would draw from the global one.
            generator=torch.Generator().manual_seed(self.sampler.seed + self.sampler.shared.next_epoch),
        )


class _HostStage(Dataset[Any]):
    """A worker's job. It holds no Trainer, so it can be pickled for spawned workers."""

    def __init__(self, dataset: BatchDataset, pipeline: Pipeline) -> None:
        self.dataset = dataset
        self.pipeline = pipeline

    def __getitem__(self, request: Request) -> tuple[int, Batch] | Exception:
        try:
            return request.epoch, self.pipeline.on_host(self.dataset.batch(request.indices), request.epoch)
        except (ValueError, OSError) as error:
            if type(error).__module__ != "builtins":  # other types may not survive pickling
                raise
            return error  # if raised here, its message would come back buried in a traceback


class _Relay:
    """Hands the current pass's requests to workers that may outlive it."""

    requests: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.requests)


def _unchanged(item: Any) -> Any:
    return item
