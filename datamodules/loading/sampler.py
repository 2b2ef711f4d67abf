"""The sampler: one rank's share of an epoch's plan."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerStatus
from torch.utils.data import DistributedSampler

from batchwell.datamodules.loading.dataset import BatchDataset, Indices
from batchwell.datamodules.loading.plan import PLAN_VERSION, Batching, Plan

# The second word of a generator's key, so that no two uses of a seed share their numbers.
_SHUFFLE, _SUBSET, _EVALUATION_ORDER = range(3)


class Request(NamedTuple):
    """One batch to read. The epoch travels with it, since persistent workers never hear of a new one."""

    epoch: int
    indices: Indices


@dataclass
class SharedState:
    """What a datamodule shares with all the loaders that it makes."""

    trainer: Trainer | None = None  # the last that the datamodule was given to
    next_epoch: int = 0  # of the next pass over the training data, when no Trainer says which
    simulated_rank: tuple[int, int] | None = None  # a rank and a world size for a check, in place of the real ones

    @property
    def running_trainer(self) -> Trainer | None:
        is_running = self.trainer is not None and self.trainer.state.status == TrainerStatus.RUNNING
        return self.trainer if is_running else None

    def rank_and_world_size(self) -> tuple[int, int]:
        """Asked at the moment of use, since a loader may be made before the processes are joined."""
        if self.simulated_rank:
            return self.simulated_rank
        if trainer := self.running_trainer:
            return trainer.global_rank, trainer.world_size
        return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class PlanSampler(DistributedSampler[Request]):
    """Yields this rank's batches. It is a `DistributedSampler` only so that Lightning leaves it in place."""

    shuffle = False

    def __init__(
        self, examples: Indices, batching: Batching, shared: SharedState, *, split: str, seed: int, drop_last: bool
    ) -> None:
        self.examples = examples
        self.batching = batching
        self.shared = shared
        self.split = split
        self.training = split == "train"
        self.seed = seed if self.training else 0
        self.drop_last = drop_last and self.training
        self._last_plan: tuple[int, int, Plan] | None = None
        self._num_planned: int | None = None

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.shared.rank_and_world_size()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self.shared.rank_and_world_size()[1]

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides the batches, besides the epoch and the data."""
        return {
            "plan version": PLAN_VERSION,
            "seed": self.seed,
            "world size": self.num_replicas,
            "training examples": len(self.examples),
            "drop_last": self.drop_last,
            **self.batching.settings,
        }

    def set_epoch(self, epoch: int) -> None:
        """Names the epoch of the next pass. Evaluation has no epochs."""
        if self.training:
            self.shared.next_epoch = int(epoch)

    def requests(self, epoch: int, first: int = 0, stop: int | None = None) -> Iterator[Request]:
        """This rank's batches of `epoch`, from step `first` up to step `stop`."""
        plan = self._plan(epoch)
        if self.training:
            self.shared.next_epoch = epoch + 1
        return (Request(epoch, plan.batch(number)) for number in self._share(plan)[first:stop])

    def __iter__(self) -> Iterator[Request]:
        return self.requests(self.shared.next_epoch if self.training else 0)

    def __len__(self) -> int:
        return len(self._share(self._plan(self._last_plan[0] if self._last_plan else 0)))

    def _share(self, plan: Plan) -> range:
        rank, world_size = self.shared.rank_and_world_size()
        return range(rank, plan.num_batches, world_size)

    def _plan(self, epoch: int) -> Plan:
        world_size = self.num_replicas
        if self._last_plan is None or self._last_plan[:2] != (epoch, world_size):
            self._last_plan = (epoch, world_size, self._make_plan(epoch, world_size))
        return self._last_plan[2]

    def _make_plan(self, epoch: int, world_size: int) -> Plan:
        data = f"The {self.split} split's {len(self.examples)} example(s)"
        if len(self.examples) < world_size:
            raise ValueError(f"{data} are too few for {world_size} rank(s): each needs one. Use fewer devices.")
        rng = np.random.default_rng([self.seed, _SHUFFLE, epoch])
        examples = self.batching.draw(self.examples, rng) if self.training else self.examples
        plan = self.batching.shuffled(examples, rng) if self.training else self.batching.in_order(examples)
        self._check_plan(plan, examples)
        plan = (self.batching.drop_last if self.drop_last else self.batching.even_out)(plan, world_size)
        if plan.num_batches == 0:
            raise ValueError(
                f"{data} do not fill one batch on each of {world_size} rank(s), so drop_last leaves nothing. "
                "Turn drop_last off, or make the batches smaller."
            )
        if self.training and plan.num_batches % world_size:
            raise ValueError(
                f"{data} cannot be cut into equally many batches for {world_size} ranks with {self.batching.settings}. "
                "Set drop_last=True, or make the batches larger."
            )
        return plan

    def _check_plan(self, plan: Plan, examples: Indices) -> None:
        rule = type(self.batching).__name__
        if not isinstance(plan, Plan):
            raise TypeError(f"{rule} must return a Plan, as Plan.cut(order, sizes) does, not a {type(plan).__name__}.")
        planned = np.bincount(plan.order[plan.bounds[0] : plan.bounds[-1]])
        if not np.array_equal(planned, np.bincount(examples)) or np.diff(plan.bounds).min() < 1:
            raise ValueError(f"{rule} must put each example in exactly one batch, and leave no batch empty.")
        if self._num_planned not in (None, plan.num_batches):
            raise ValueError(
                f"{rule} made {self._num_planned} batches in one epoch and {plan.num_batches} in another. "
                "Lightning reads that number once, so it must stay the same."
            )
        self._num_planned = plan.num_batches


def training_examples(dataset: BatchDataset, subset: int | float | None) -> Indices:
    """All of a dataset's indices, or a fixed random count or share of them."""
    size = len(dataset)
    if subset is None:
        return np.arange(size)
    count = max(round(subset * size), 1) if isinstance(subset, float) else subset
    if count > size:
        raise ValueError(f"train_subset={subset} is more than the {size} training examples.")
    # A prefix of one fixed order, so that a smaller subset lies within a larger one.
    return np.sort(_fixed_order(size, _SUBSET)[:count])


def evaluation_examples(dataset: BatchDataset) -> Indices:
    """A dataset's indices, in the order in which evaluation visits them."""
    return _fixed_order(len(dataset), _EVALUATION_ORDER) if dataset.sorted_by_class else np.arange(len(dataset))


def _fixed_order(size: int, purpose: int) -> Indices:
    # Of NumPy's generators, only the legacy one is promised never to change.
    return np.random.RandomState([0, purpose, 0]).permutation(size)
