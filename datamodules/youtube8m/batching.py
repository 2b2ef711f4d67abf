"""Other orders of training than a shuffle of the whole split."""

from typing import Any

import numpy as np

from batchwell.datamodules.loading.dataset import Indices
from batchwell.datamodules.loading.plan import FixedSize, Plan


class WindowShuffle(FixedSize):
    """Takes the shards in a random order, a window at a time, and shuffles the examples within each window.

    Args:
        batch_size: The examples in a batch.
        shard_starts: The first example of each shard, and then the number of examples.
        window_size: The shards in a window.
    """

    def __init__(self, batch_size: int, shard_starts: Indices, window_size: int) -> None:
        super().__init__(batch_size)
        self.shard_starts, self.window_size = shard_starts, window_size

    @property
    def settings(self) -> dict[str, Any]:
        return {**super().settings, "shuffle_window": self.window_size}

    def shuffled(self, examples: Indices, rng: np.random.Generator) -> Plan:
        windows = rng.permutation(len(self.shard_starts) - 1) // self.window_size
        order = rng.permutation(examples)
        return self.in_order(order[windows.repeat(np.diff(self.shard_starts))[order].argsort(kind="stable")])
