"""Convolution along ragged sequences."""

import torch
from torch import nn

from batchwell.batch.containers import Ragged
from batchwell.batch.offsets import row_owners
from batchwell.errors.arguments import whole_number
from batchwell.models.layers.lengths import require_ragged


class SequenceConv(nn.Module):
    """A convolution along each innermost sequence, which sees zeros beyond its ends and keeps its length.

    Step ``t`` reads steps ``t + context_start`` to ``t + context_start + window - 1``.

    Args:
        in_features: The width of an input row.
        out_features: The number of filters.
        window: The number of steps that a filter reads.
        context_start: By default ``-(window // 2)``, so an even window leans left. ``1 - window`` is causal.
        bias: Whether to add a bias.

    Attributes:
        linear: The filters, which act on a window's rows laid side by side.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        window: int = 3,
        *,
        context_start: int | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.window = whole_number("window", window)
        self.context_start = -(window // 2) if context_start is None else context_start
        self.linear = nn.Linear(window * in_features, out_features, bias=bias)

    def forward(self, sequences: Ragged) -> Ragged:
        """Maps values ``[N, in_features]`` to ``[N, out_features]``."""
        require_ragged(sequences, self.in_features)
        values, offsets = sequences.values, sequences.offsets[-1]
        owners = row_owners(offsets, values.shape[0]).unsqueeze(1)
        shifts = torch.arange(self.context_start, self.context_start + self.window, device=values.device)
        rows = torch.arange(values.shape[0], device=values.device).unsqueeze(1) + shifts
        rows = torch.where((rows >= offsets[owners]) & (rows < offsets[owners + 1]), rows, values.shape[0])
        windows = nn.functional.pad(values, (0, 0, 0, 1)).index_select(0, rows.view(-1))
        return Ragged(self.linear(windows.view(values.shape[0], self.linear.in_features)), sequences.offsets)

    def extra_repr(self) -> str:
        return f"window={self.window}, context_start={self.context_start}"
