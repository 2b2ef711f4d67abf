"""The loader, which yields finished batches to a Trainer and to a plain loop alike."""

import multiprocessing
import os
import signal
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from batchwell.batch.buffers import pinned_memory
from batchwell.batch.containers import Batch
from batchwell.datamodules.loading.dataset import BatchDataset
from batchwell.datamodules.loading.pipeline import CPU, Pipeline, pinned
from batchwell.datamodules.loading.reading import read_batches
from batchwell.datamodules.loading.sampler import PlanSampler, Request
from batchwell.errors.refusals import REFUSAL_TYPES, WorkerTraceback, is_refusal
from batchwell.saving.plain import to_plain
from batchwell.training.install import make_exact
from batchwell.training.internals import queries

NO_OVERFIT_BATCHES = (
    "overfit_batches replaces the sampler, which batchwell's loaders cannot do without. "
    "Set the datamodule's train_subset instead, to train on the same few examples in every epoch."
)
_SEEDS_PER_RANK = 1_000_003


class Loader(DataLoader[Any]):
    """Loads one split. It stores no position: while a Trainer fits with it, it asks that Trainer.

    Lightning builds a prediction loader anew from these arguments, so nothing may be set on it afterwards.
    `settings` are the datamodule's part of what a resume compares.
    """

    dataset: BatchDataset
    sampler: PlanSampler
    asks_trainer_for_position = True
    latest_batch_size: int | None = None  # of the batch that it last yielded

    def __init__(
        self,
        dataset: BatchDataset,
        *,
        sampler: PlanSampler,
        pipeline: Pipeline,
        pin: bool | None,
        before_pass: Callable[[], None],
        settings: dict[str, Any],
        **options: Any,
    ) -> None:
        if not isinstance(sampler, PlanSampler):
            raise ValueError(NO_OVERFIT_BATCHES)
        options["batch_size"] = None
        super().__init__(dataset, sampler=sampler, **options)
        self.pipeline = pipeline
        self.pin = pin
        self.before_pass = before_pass
        self.settings = settings
        self._idle_workers: list[DataLoader[Any]] = []

    def set_epoch(self, epoch: int) -> None:
        """Names the epoch of the next pass, in a loop of your own."""
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        # Passed in place of its datamodule, a loader first meets the Trainer here.
        if trainer := queries.calling_trainer():
            self.sampler.shared.trainer = trainer
            make_exact(trainer)
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # As a generator, this runs at the first next(), by when Lightning has settled its counters.
        self.before_pass()
        requests, trainer = self._requests(), self.sampler.shared.running_trainer
        device = trainer.strategy.root_device if trainer else CPU
        pin = device.type == "cuda" if self.pin is None else self.pin and torch.cuda.is_available()
        batches = self._read_in_workers(requests, pin) if self.num_workers else self._read_here(requests, device, pin)
        for epoch, batch in batches:
            self.latest_batch_size = len(batch["index"])
            yield self.pipeline.on_device(batch, epoch, device, pin=pin)

    def state_dict(self) -> dict[str, Any]:
        """What must stay the same for a resume in mid-epoch. It holds no position."""
        trainer, data = self.sampler.shared.trainer, f"{len(self.dataset)} examples {self.dataset.fingerprint}".strip()
        if " at 0x" in data:
            raise TypeError(f"{type(self.dataset).__name__}.fingerprint holds a memory address. Give a digest as text.")
        accumulation = queries.accumulation(trainer, trainer.current_epoch) if trainer else 1
        state = {**self.sampler.settings, "accumulate_grad_batches": accumulation, "data": data, **self.settings}
        return dict(to_plain(state, "The loader's state"))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.sampler.shared.running_trainer is None:
            warnings.warn(
                "Without a Trainer, an unfinished epoch starts over. Call set_epoch to name it.", stacklevel=2
            )

    def _requests(self) -> Iterator[Request]:
        trainer = self.sampler.shared.running_trainer
        if trainer is None or not queries.trains_on(trainer, self):
            return iter(self.sampler)
        if not queries.is_trainers_pass(trainer):
            return self.sampler.requests(trainer.current_epoch)
        return self.sampler.requests(*queries.position(trainer))

    def _read_here(self, requests: Iterator[Request], device: torch.device, pin: bool) -> Iterator[tuple[int, Batch]]:
        # Any other step must see the true batch, and on this thread: one that forks the global generator would race
        # with the model.
        transform_while_reading = self.pipeline.host_is_rowwise

        def read(request: Request) -> Batch:
            batch = self.dataset.batch(request.indices)
            return self.pipeline.on_host(batch, request.epoch) if transform_while_reading else batch

        def read_pinned(request: Request) -> Batch:
            with torch.cuda.device(device), pinned_memory():  # a new thread starts on device 0
                return pinned(read(request))

        batches = read_batches(
            read_pinned if pin and device.type == "cuda" and transform_while_reading else read,
            requests,
            num_together=self.dataset.read_together,
            num_threads=self.dataset.read_ahead,
        )
        for epoch, batch in batches:
            yield epoch, batch if transform_while_reading else self.pipeline.on_host(batch, epoch)

    def _read_in_workers(self, requests: Iterator[Request], pin: bool) -> Iterator[tuple[int, Batch]]:
        # Persistent workers serve one pass at a time, so a second pass beside it gets its own.
        workers = self._idle_workers.pop() if self._idle_workers else self._new_workers()
        workers.pin_memory = pin
        workers.sampler.requests = requests  # type: ignore[attr-defined]
        try:
            for result in workers:
                if isinstance(result, _Failure):
                    raise result.error from WorkerTraceback(result.traceback) if result.traceback else None
                yield result
        finally:
            self._idle_workers = [workers]

    def _new_workers(self) -> DataLoader[Any]:
        seed = self.sampler.seed + self.sampler.shared.next_epoch + self.sampler.rank * _SEEDS_PER_RANK
        return DataLoader(
            _HostStage(self.dataset, self.pipeline),
            batch_size=None,
            sampler=_Relay(),
            collate_fn=_unchanged,
            num_workers=self.num_workers,
            persistent_workers=self.persistent_workers,
            prefetch_factor=self.prefetch_factor,
            multiprocessing_context=self.multiprocessing_context,
            worker_init_fn=partial(_start_worker, self.worker_init_fn),
            # Without a generator of its own, starting the workers would draw from the global one.
            generator=torch.Generator().manual_seed(seed),
        )


class _HostStage(Dataset[Any]):
    """A worker's job. It holds no Trainer, so it can be pickled for spawned workers."""

    def __init__(self, dataset: BatchDataset, pipeline: Pipeline) -> None:
        self.dataset = dataset
        self.pipeline = pipeline

    def __getitem__(self, request: Request) -> "tuple[int, Batch] | _Failure":
        try:
            return request.epoch, self.pipeline.on_host(self.dataset.batch(request.indices), request.epoch)
        except REFUSAL_TYPES as error:
            if type(error).__module__ != "builtins":  # other types may not survive pickling
                raise
            return _Failure(error, None if is_refusal(error) else traceback.format_exc())


@dataclass
class _Failure:
    """An error on its way out of a worker. If it were raised there, its message would be buried in a traceback."""

    error: Exception
    traceback: str | None


class _Relay:
    """Hands the current pass's requests to workers that may outlive it."""

    requests: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.requests)


def _start_worker(users_function: Callable[[int], None] | None, number: int) -> None:
    # A scheduler sends SIGTERM to every process of a job. The worker must outlive that, until the run is saved.
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_on_parents_sigterm, daemon=True).start()
    if users_function:
        users_function(number)


def _exit_on_parents_sigterm() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != multiprocessing.parent_process().pid:  # type: ignore[union-attr]
        pass
    os._exit(0)


def _unchanged(item: Any) -> Any:
    return item
