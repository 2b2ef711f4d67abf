"""The closing rule of Fuel's `MaximumFrameCache`, whose limit is a floor."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell.datamodules.loading.dataset import Indices
from batchwell.datamodules.loading.plan import Batching, Plan

_PACKING_SEED = 123  # the seed of the original's training script


@dataclass(eq=False)
class FrameFloor(Batching):
    """Closes a batch once its size times its longest length has reached `max_frames`, so it may far exceed that.

    The examples are cut into pools, and no batch spans two. Packing anew would change the number of batches from
    epoch to epoch, so training packs once, each pool in a fixed random order, and shuffles the batches.

    Args:
        lengths: The length of every example of the dataset.
        max_frames: The padded size at which a batch closes.
        batch_size: A ceiling on its number of examples.
        pool_size: The number of consecutive examples in a pool.
    """

    lengths: Indices
    max_frames: int
    batch_size: int | None = None
    pool_size: int = 200

    @property
    def settings(self) -> dict[str, Any]:
        sizes = {"max_frames": self.max_frames, "batch_size": self.batch_size, "pool_size": self.pool_size}
        return {"closing_rule": "floor", **sizes}

    def in_order(self, examples: Indices) -> Plan:
        return self.pack(self._pools(examples))

    def shuffled(self, examples: Indices, rng: np.random.Generator) -> Plan:
        fixed = np.random.default_rng(_PACKING_SEED)
        return self.pack([fixed.permutation(pool) for pool in self._pools(examples)]).shuffle_batches(rng)

    def pack(self, pools: list[Indices]) -> Plan:
        """Walks each pool in the order given."""
        sizes = []
        for pool in pools:
            size = longest = 0
            for walked, length in enumerate(self.lengths[pool].tolist(), start=1):
                size, longest = size + 1, max(longest, length)
                if size * longest >= self.max_frames or size == self.batch_size or walked == len(pool):
                    sizes.append(size)
                    size = longest = 0
        return Plan.cut(np.concatenate(pools), np.array(sizes))

    def _pools(self, examples: Indices) -> list[Indices]:
        return [examples[start : start + self.pool_size] for start in range(0, len(examples), self.pool_size)]
