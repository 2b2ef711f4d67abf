"""The published YouTube-8M networks. Each maps a batch's rgb and audio features to one logit per class."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from batchwell.batch import Batch, Ragged
from batchwell.frames import Frames, padded_size
from batchwell.models.layers.pooling import sequence_pool
from batchwell.models.layers.video_pooling import AttentionCluster, AttentionLSTM, MaskedBatchNorm, NeXtVLAD

MODALITIES = ("rgb", "audio")


class FrameNetwork(nn.Module):
    """Pools each modality's frames on its own, joins the two vectors, and classifies them."""

    def __init__(self, rgb_pool: nn.Module, audio_pool: nn.Module, hidden: nn.Module, classifier: nn.Linear) -> None:
        super().__init__()
        self.pools = nn.ModuleList([rgb_pool, audio_pool])
        self.hidden = hidden
        self.classifier = classifier

    def forward(self, batch: Batch) -> Tensor:
        pooled = []
        for pool, name in zip(self.pools, MODALITIES, strict=True):
            frames = Frames(batch, name)
            if isinstance(pool, AttentionLSTM):
                pooled.append(pool(frames.ragged(), padded_size(batch, name)))
            else:
                pooled.append(pool(frames.padded(None), frames.mask()))
        logits: Tensor = self.classifier(self.hidden(torch.cat(pooled, dim=1)))
        return logits


class MeanNetwork(nn.Module):
    """Classifies a video's mean features, joined and scaled to unit length, as Google's baselines do."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, batch: Batch) -> Tensor:
        means = torch.cat([_mean(batch, name) for name in MODALITIES], dim=1)
        logits: Tensor = self.classifier(functional.normalize(means))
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
        gates = self.gates(features).view(features.shape[0], -1, self.num_classes)
        experts = self.experts(features).view(features.shape[0], -1, self.num_classes)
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


def _mean(batch: Batch, name: str) -> Any:
    field = batch[name]
    if isinstance(field, Ragged):
        return sequence_pool(field, "average")
    if field.ndim == 2:  # video-level
        return field
    mask = Frames(batch, name).mask()
    return ((mask / mask.sum(1, keepdim=True)).to(field.dtype)[:, None] @ field).squeeze(1)


def _two_layers(width: int, sizes: Sequence[int], first_activation: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(width, sizes[0]), first_activation, nn.Linear(sizes[0], sizes[1]), nn.Tanh())


def _he_normal(network: nn.Module) -> nn.Module:
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return network
