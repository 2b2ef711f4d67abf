"""Metrics of latent-variable models.

They add in fixed point. Unlike a sum of floats, that gives the very same total in any order, and so
at any batch size and rank count; and it needs no float64, which some devices lack.
"""

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from batchwell.models.metrics.counting import CountingMetric

ACTIVITY_THRESHOLD = 0.01

_SCALE = 2**20


class MeanNLL(CountingMetric):
    """The mean negative log-likelihood, in nats per example. It is NaN if any example's is not finite."""

    higher_is_better = False
    total: Tensor
    count: Tensor
    num_infinite: Tensor

    def __init__(self) -> None:
        super().__init__()
        self._add_counters(total=(), count=(), num_infinite=())

    def update(self, log_likelihoods: Tensor) -> None:
        self.total -= _fixed_point(log_likelihoods).sum()
        self.count += len(log_likelihoods)
        self.num_infinite += (~log_likelihoods.isfinite()).sum()

    def compute(self) -> Tensor:
        mean = torch.nan if self.num_infinite or not self.count else self.total.item() / _SCALE / self.count.item()
        return torch.tensor(mean, dtype=torch.float32, device=self.device)


class StandardError(Metric):
    """The standard error of the mean of one value per example."""

    is_differentiable = False
    full_state_update = False
    scores: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("scores", [], dist_reduce_fx="cat")  # their squares could overflow the fixed point

    def update(self, scores: Tensor) -> None:
        self.scores.append(scores.float())

    def compute(self) -> Tensor:
        scores = dim_zero_cat(self.scores).cpu().double().sort().values
        error = (scores.var() / len(scores)).sqrt() if len(scores) > 1 else torch.zeros(())
        return error.float().to(self.device)


class ActiveUnits(CountingMetric):
    """How many latent units have a posterior mean whose variance over the examples exceeds 0.01."""

    sums: Tensor
    count: Tensor

    def __init__(self, num_units: int) -> None:
        super().__init__()
        self._add_counters(sums=(2, num_units), count=())

    def update(self, means: Tensor) -> None:
        means = means.float()
        self.sums += _fixed_point(torch.stack([means, means.square()])).sum(dim=1)
        self.count += len(means)

    def compute(self) -> Tensor:
        moments = self.sums.cpu().double() / _SCALE / self.count.item()
        return (moments[1] - moments[0].square() > ACTIVITY_THRESHOLD).sum().float().to(self.device)


def _fixed_point(values: Tensor) -> Tensor:
    return (values.float().nan_to_num(0, 0, 0) * _SCALE).round().long()
