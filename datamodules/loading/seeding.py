"""Running a user's code under a known seed, without a trace in the global generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from batchwell.training.generators import global_states, seed_globals, set_global_states

_CPU = torch.device("cpu")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the host's generators of torch, NumPy and Python, and puts them back however the block ends."""
    states = global_states(_CPU)
    try:
        reseed(seed)
        yield
    finally:
        set_global_states(states, _CPU)


def reseed(seed: int) -> None:
    """Seeds them again, within `seeded`."""
    seed_globals(seed, _CPU)
