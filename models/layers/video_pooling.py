"""The published ways to pool one modality's frames into one vector per video."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from batchwell.batch.containers import Ragged
from batchwell.models.layers.lstm import SequenceLSTM
from batchwell.models.layers.pooling import sequence_pool, sequence_softmax
from batchwell.models.modes import precise


class AttentionLSTM(nn.Module):
    """A bidirectional LSTM whose states are averaged with learned attention. Takes ragged frames `[N, width]`."""

    def __init__(self, width: int, *, embedding_size: int = 512, lstm_size: int = 1024, dropout: float = 0.5) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(width, embedding_size), nn.Tanh())
        self.lstm = SequenceLSTM(embedding_size, lstm_size, bidirectional=True)
        self.dropout = nn.Dropout(dropout)
        self.score = nn.Linear(self.lstm.output_size, 1)
        self.output_size = self.lstm.output_size

    def forward(self, frames: Ragged, max_length: int | None = None) -> Tensor:
        states = self.lstm(frames.map(self.embed), max_length).map(self.dropout)
        weights = sequence_softmax(states.map(self.score)).values
        pooled: Tensor = sequence_pool(states.map(lambda values: values * weights), "sum")
        return pooled


class AttentionCluster(nn.Module):
    """Attention units with the shifting operation (Long et al., 2018). Takes frames `[B, T, width]` and a mask."""

    def __init__(self, width: int, *, num_clusters: int = 32) -> None:
        super().__init__()
        self.score = nn.Linear(width, num_clusters)
        self.scale = nn.Parameter(torch.randn(num_clusters, 1) * num_clusters**-0.25)
        self.shift = nn.Parameter(torch.randn(num_clusters, 1) * num_clusters**-0.25)
        self.output_size = num_clusters * width

    def forward(self, frames: Tensor, mask: Tensor) -> Tensor:
        weights = self.score(frames).masked_fill(~mask[..., None], -torch.inf).softmax(dim=1)
        units = (weights.mT @ frames) * self.scale + self.shift
        scaled: Tensor = functional.normalize(units, dim=2) / len(self.scale) ** 0.5
        return scaled.flatten(1)


class NeXtVLAD(nn.Module):
    """VLAD pooling over groups of an expanded frame (Lin et al., 2018). Takes frames `[B, T, width]` and a mask."""

    def __init__(self, width: int, *, num_clusters: int = 128, expansion: int = 2, num_groups: int = 8) -> None:
        super().__init__()
        expanded = width * expansion
        if expanded % num_groups:
            raise ValueError(f"num_groups is {num_groups}, which must divide width x expansion, {expanded}.")
        group_width = expanded // num_groups
        self.expand = nn.Linear(width, expanded)
        self.gate = nn.Linear(expanded, num_groups)
        self.assign = nn.Linear(expanded, num_groups * num_clusters, bias=False)
        self.assign_norm = MaskedBatchNorm(num_groups * num_clusters)
        self.centres = nn.Parameter(nn.init.kaiming_normal_(torch.empty(num_clusters, group_width)))
        self.output_size = num_clusters * group_width
        self.output_norm = MaskedBatchNorm(self.output_size)

    def forward(self, frames: Tensor, mask: Tensor) -> Tensor:
        num_clusters, group_width = self.centres.shape
        expanded = self.expand(frames)
        gates = self.gate(expanded).sigmoid() * mask[..., None]
        scores = self.assign_norm(self.assign(expanded).flatten(0, 1), mask.flatten())
        # From here on, each group of each frame is one item to assign.
        weights = scores.view(frames.shape[0], -1, num_clusters).softmax(dim=2) * gates.view(frames.shape[0], -1, 1)
        groups = expanded.view(frames.shape[0], -1, group_width)
        residuals = weights.mT @ groups - weights.sum(1)[..., None] * self.centres
        pooled: Tensor = self.output_norm(functional.normalize(residuals, dim=2).flatten(1))
        return pooled


class ClassAttention(nn.Module):
    """Attention for each class (Kong et al., 2018). Takes frames `[B, T, width]` and a mask, and gives logits.

    Every frame gives a probability and a weight for each class. A class's probability is their weighted mean.
    """

    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        self.decide, self.attend = nn.Linear(width, num_classes), nn.Linear(width, num_classes)
        nn.init.constant_(self.decide.bias, -math.log(num_classes))  # most classes are absent from most examples

    def forward(self, frames: Tensor, mask: Tensor) -> Tensor:
        logits = precise(self.decide(frames))
        weights = (precise(self.attend(frames)).sigmoid() + 1e-7) * mask[..., None]
        # The weights' sum cancels in the odds, and neither side is found by subtracting from 1.
        present, absent = ((weights * side.sigmoid()).sum(1) for side in (logits, -logits))
        return ((present + 1e-30).log() - (absent + 1e-30).log()).to(frames.dtype)


class MaskedBatchNorm(_BatchNorm):
    """`BatchNorm1d` over the rows that a mask keeps, without the wait for the device that selecting them would cost.

    A single row, as in a last batch of one video, has no variance: the running statistics then stand in, unchanged.
    Weight averaging recomputes its statistics as it does those of torch's layers. `SyncBatchNorm` cannot replace it.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(self, width: int, *, momentum: float | None = 0.1, eps: float = 1e-5) -> None:
        super().__init__(width, eps, momentum)
        self.register_buffer("running_mean", torch.zeros(width, dtype=torch.float32))
        self.register_buffer("running_var", torch.ones(width, dtype=torch.float32))
        self.register_buffer("num_batches_tracked", torch.tensor(0), persistent=False)  # stored models have none

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        # torch's layer would add a `num_batches_tracked` to a state that has none, and then find it unexpected.
        nn.Module._load_from_state_dict(self, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # In half precision, a running mean would stop short of its target once its steps round to nothing.
        statistics = {"running_mean": self.running_mean, "running_var": self.running_var}
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, before in statistics.items():
            if (after := getattr(self, name)).itemsize < 4:
                setattr(self, name, before.to(after.device, torch.float32))
        return self

    def forward(self, rows: Tensor, mask: Tensor | None = None) -> Tensor:
        """Normalises `[N, width]`. Rows where the mask `[N]` is false count for nothing."""
        values = precise(rows)
        mean, variance = self.running_mean.clone(), self.running_var.clone()
        if self.training:
            kept = values.new_ones(values.shape[0], 1) if mask is None else mask[:, None].to(values.dtype)
            count = kept.sum()
            mean = torch.where(count > 1, (values * kept).sum(0) / count, mean)
            variance = torch.where(count > 1, ((values - mean) * kept).square().sum(0) / count, variance)
            if self.track_running_stats:
                self._track(mean.detach(), variance.detach(), count)
        return torch.addcmul(self.bias, values - mean, self.weight * (variance + self.eps).rsqrt()).to(rows.dtype)

    def _track(self, mean: Tensor, variance: Tensor, count: Tensor) -> None:
        self.num_batches_tracked += count > 1
        rate = 1 / self.num_batches_tracked.clamp(min=1) if self.momentum is None else self.momentum
        unbiased = variance * (count / (count - 1)).where(count > 1, 1)
        self.running_mean += rate * (mean - self.running_mean)
        self.running_var += rate * (unbiased - self.running_var)
