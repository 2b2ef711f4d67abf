"""The published YouTube-8M networks. Each maps rgb and audio features to one logit a class."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from batchwell.batch import Ragged
from batchwell.models.layers.pooling import sequence_pool
from batchwell.models.layers.video_pooling import AttentionCluster, AttentionLSTM, MaskedBatchNorm, NeXtVLAD
from batchwell.offsets import length_mask, offsets_of


class Features(NamedTuple):
    """One modality as the batch has it: ragged frames, padded frames with their lengths, or one vector a video."""

    values: Tensor | Ragged
    lengths: Tensor | None = None

    def ragged(self) -> Ragged:
        if isinstance(self.values, Ragged):
            return self.values
        frames, mask = self.padded()
        return Ragged(frames[mask], (offsets_of(mask.sum(1)),))

    def padded(self) -> tuple[Tensor, Tensor]:
        if isinstance(self.values, Ragged):
            return self.values.to_padded()
        if self.lengths is None:
            return self.values, self.values.new_ones(self.values.shape[:2], dtype=torch.bool)
        return self.values, length_mask(self.lengths, self.values.shape[1])

    def mean(self) -> Tensor:
        if isinstance(self.values, Ragged):
            pooled: Tensor = sequence_pool(self.values, "average")
            return pooled
        if self.values.ndim == 2:
            return self.values
        frames, mask = self.padded()
        return ((mask / mask.sum(1, keepdim=True)).to(frames.dtype)[:, None] @ frames).squeeze(1)


class FrameNetwork(nn.Module):
    """Pools each modality's frames on its own, joins the two vectors, and classifies them."""

    def __init__(self, rgb_pool: nn.Module, audio_pool: nn.Module, hidden: nn.Module, classifier: nn.Linear) -> None:
        super().__init__()
        self.pools = nn.ModuleList([rgb_pool, audio_pool])
        self.hidden = hidden
        self.classifier = classifier

    def forward(self, rgb: Features, audio: Features) -> Tensor:
        pooled = [
            pool(features.ragged()) if isinstance(pool, AttentionLSTM) else pool(*features.padded())
            for pool, features in zip(self.pools, (rgb, audio), strict=True)
        ]
        logits: Tensor = self.classifier(self.hidden(torch.cat(pooled, dim=1)))
        return logits


class MeanNetwork(nn.Module):
    """Classifies a video's mean features, joined and scaled to unit length, as Google's baselines do."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, rgb: Features, audio: Features) -> Tensor:
        logits: Tensor = self.classifier(functional.normalize(torch.cat([rgb.mean(), audio.mean()], dim=1)))
        return logits


class MixtureOfExperts(nn.Module):
    """For each class, a softmax gate chooses among logistic experts and one more that always says no."""

    def __init__(self, width: int, num_classes: int, num_experts: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.gates = nn.Linear(width, (num_experts + 1) * num_classes, bias=False)
        self.experts = nn.Linear(width, num_experts * num_classes)

    def forward(self, features: Tensor) -> Tensor:
        """The mixture's log odds, which stay finite where its probability would round to 0 or 1."""
        gates = self.gates(features).view(len(features), -1, self.num_classes)
        experts = self.experts(features).view(len(features), -1, self.num_classes)
        # The softmax's denominator cancels in the odds.
        yes = gates[:, :-1] + functional.logsigmoid(experts)
        no = torch.cat([yes - experts, gates[:, -1:]], dim=1)
        return torch.logsumexp(yes, dim=1) - torch.logsumexp(no, dim=1)


class GatedProjection(nn.Module):
    """NeXtVLAD's hidden layer, scaled by a squeeze-and-excitation gate."""

    def __init__(self, width: int, hidden_size: int, gate_size: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Linear(width, hidden_size, bias=False), MaskedBatchNorm(hidden_size))
        self.gate = nn.Sequential(
            nn.Linear(hidden_size, gate_size, bias=False),
            MaskedBatchNorm(gate_size),
            nn.ReLU(),
            nn.Linear(gate_size, hidden_size, bias=False),
            nn.Sigmoid(),
        )

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.project(features)
        gated: Tensor = hidden * self.gate(hidden)
        return gated


def attention_lstm_network(
    widths: Sequence[int], num_classes: int, *, hidden_sizes: Sequence[int] = (8192, 4096), **pooling: Any
) -> nn.Module:
    """PaddleVideo's AttentionLSTM. `pooling` goes to `AttentionLSTM`."""
    rgb, audio = (AttentionLSTM(width, **pooling) for width in widths)
    hidden = _two_layers(rgb.output_size + audio.output_size, hidden_sizes, nn.ReLU())
    return FrameNetwork(rgb, audio, hidden, nn.Linear(hidden_sizes[1], num_classes))


def attention_cluster_network(
    widths: Sequence[int],
    num_classes: int,
    *,
    dropout: float,
    hidden_sizes: Sequence[int] = (1024, 4096),
    **pooling: Any,
) -> nn.Module:
    """Paddle's AttentionCluster. `pooling` goes to `AttentionCluster`."""
    rgb, audio = (AttentionCluster(width, **pooling) for width in widths)
    hidden = nn.Sequential(
        nn.Dropout(dropout), _two_layers(rgb.output_size + audio.output_size, hidden_sizes, nn.Tanh())
    )
    return _he_normal(FrameNetwork(rgb, audio, hidden, nn.Linear(hidden_sizes[1], num_classes)))


def nextvlad_network(
    widths: Sequence[int],
    num_classes: int,
    *,
    dropout: float,
    hidden_sizes: Sequence[int] = (2048, 256),
    **pooling: Any,
) -> nn.Module:
    """Paddle's NeXtVLAD. `pooling` goes to `NeXtVLAD`."""
    rgb, audio = (NeXtVLAD(width, **pooling) for width in widths)
    hidden = nn.Sequential(nn.Dropout(dropout), GatedProjection(rgb.output_size + audio.output_size, *hidden_sizes))
    return _he_normal(FrameNetwork(rgb, audio, hidden, nn.Linear(hidden_sizes[0], num_classes)))


def mean_network(widths: Sequence[int], num_classes: int, *, num_experts: int | None = None) -> nn.Module:
    """Google's logistic baseline or, given `num_experts`, its mixture of experts."""
    width = sum(widths)
    return MeanNetwork(
        MixtureOfExperts(width, num_classes, num_experts) if num_experts else nn.Linear(width, num_classes)
    )


def _two_layers(width: int, sizes: Sequence[int], first_activation: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(width, sizes[0]), first_activation, nn.Linear(sizes[0], sizes[1]), nn.Tanh())


def _he_normal(network: nn.Module) -> nn.Module:
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return network
