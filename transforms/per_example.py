"""The bridge to transforms that take one example, such as torchvision's."""

from collections.abc import Callable
from typing import Any

import torch

from batchwell.batch.containers import Batch, Ragged, get_field
from batchwell.transforms.compose import RandomTransform
from batchwell.transforms.noise import Noise


class PerExample(RandomTransform):
    """Applies a one-example transform to each row of a field.

    torch's CPU generator is seeded for each example and restored afterwards, so the result is as
    repeatable as that of any other transform. This is a Python loop, and far slower than a
    whole-batch step.

    Args:
        transform: Takes one example's tensor and returns a tensor.
        field: A tensor or one-level `Ragged` field. A ragged example may change its length.
    """

    def __init__(self, transform: torch.nn.Module | Callable[[Any], Any], field: str = "image") -> None:
        self.transform = transform
        self.field = field

    def __call__(self, batch: Batch, noise: Noise) -> Batch:
        column = get_field(batch, self.field)
        is_ragged = isinstance(column, Ragged)
        examples = column.values.split(column.lengths.tolist()) if is_ragged else column
        results = []
        with torch.random.fork_rng(devices=[]):
            for example, seed in zip(examples, noise.seeds().tolist(), strict=True):
                torch.default_generator.manual_seed(seed)
                results.append(self.transform(example.clone()))  # the transform may work in place
        if is_ragged:
            lengths = torch.tensor([len(result) for result in results], device=column.values.device)
            return {**batch, self.field: Ragged.from_lengths(torch.cat(results), lengths)}
        return {**batch, self.field: torch.stack(results)}
