"""The video networks. Each maps a batch's features to one logit per class, with a last part named `classifier`."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from batchwell.batch.containers import Batch, Ragged
from batchwell.batch.frames import Frames, padded_size
from batchwell.batch.offsets import length_mask
from batchwell.models import own_encoder
from batchwell.models.base import Spec
from batchwell.models.layers.pooling import sequence_pool
from batchwell.models.layers.video_pooling import (
    AttentionCluster,
    AttentionLSTM,
    ClassAttention,
    MaskedBatchNorm,
    NeXtVLAD,
)
from batchwell.models.video.inputs import is_video_level, joined_frames

Widths = Mapping[str, int]
"""The width of each feature that a network takes."""

# The options that each encoder takes.
NETWORK_OPTIONS = {
    "lstm": ("embedding_size", "lstm_size", "hidden_sizes", "dropout"),
    "attention_cluster": ("num_clusters", "hidden_sizes", "dropout"),
    "nextvlad": ("num_clusters", "expansion", "num_groups", "hidden_sizes", "dropout"),
    "logistic": (),
    "moe": ("num_experts",),
    "attention": ("hidden_sizes", "dropout"),
}
_POOLING_LAYERS = {"lstm": AttentionLSTM, "attention_cluster": AttentionCluster, "nextvlad": NeXtVLAD}
_HIDDEN_SIZES = {"lstm": (8192, 4096), "attention_cluster": (1024, 4096), "nextvlad": (2048, 256)}
_USUAL_FRAMES = {"clips": 10, "segments": 5}


class FrameNetwork(nn.Module):
    """Paddle's networks, which pool each feature's frames on its own, join the vectors, and classify them."""

    def __init__(self, encoder: str, widths: Widths, num_classes: int, **options: Any) -> None:
        super().__init__()
        first, second = options.pop("hidden_sizes", _HIDDEN_SIZES[encoder])
        dropout = None if encoder == "lstm" else nn.Dropout(options.pop("dropout"))  # the LSTM's is within its pooling
        pools: list[Any] = [_POOLING_LAYERS[encoder](width, **options) for width in widths.values()]
        self.features, self.pools = list(widths), nn.ModuleList(pools)
        width = sum(pool.output_size for pool in pools)
        hidden: nn.Module
        if encoder == "nextvlad":
            hidden, output_size = GatedProjection(width, first, second), first
        else:
            activation = nn.ReLU() if encoder == "lstm" else nn.Tanh()
            hidden = nn.Sequential(nn.Linear(width, first), activation, nn.Linear(first, second), nn.Tanh())
            output_size = second
        self.hidden = hidden if dropout is None else nn.Sequential(dropout, hidden)
        self.classifier = nn.Linear(output_size, num_classes)
        if encoder != "lstm":
            self.apply(_he_normal)

    def forward(self, batch: Batch) -> Tensor:
        pooled = []
        for pool, name in zip(self.pools, self.features, strict=True):
            frames = Frames(batch, name)
            if isinstance(pool, AttentionLSTM):
                pooled.append(pool(frames.ragged(), padded_size(batch, name)))
            else:
                pooled.append(pool(frames.padded(None), frames.mask()))
        logits: Tensor = self.classifier(self.hidden(torch.cat(pooled, dim=1)))
        return logits


class MeanNetwork(nn.Module):
    """Google's baselines on the mean features, joined and scaled to unit length: logistic, or a mixture of experts."""

    def __init__(self, widths: Widths, num_classes: int, *, num_experts: int | None = None) -> None:
        super().__init__()
        self.features, width = list(widths), sum(widths.values())
        self.classifier = (
            MixtureOfExperts(width, num_classes, num_experts) if num_experts else nn.Linear(width, num_classes)
        )

    def forward(self, batch: Batch) -> Tensor:
        means = torch.cat([_mean(batch, name) for name in self.features], dim=1)
        logits: Tensor = self.classifier(functional.normalize(means))
        return logits


class AttentionNetwork(nn.Module):
    """Dense layers on each frame, which also see the mean frame, and then attention for each class."""

    def __init__(
        self, widths: Widths, num_classes: int, *, dropout: float, hidden_sizes: Sequence[int] = (512, 512)
    ) -> None:
        super().__init__()
        self.features, sizes = list(widths), [sum(widths.values()), *hidden_sizes]
        self.layers = nn.ModuleList(ContextLayer(*pair, dropout) for pair in pairwise(sizes))
        self.classifier = ClassAttention(sizes[-1], num_classes)

    def forward(self, batch: Batch) -> Tensor:
        frames, lengths = joined_frames(batch, self.features)
        mask = length_mask(lengths, frames.shape[1])
        for layer in self.layers:
            frames = layer(frames, mask)
        logits: Tensor = self.classifier(frames, mask)
        return logits


class ContextLayer(nn.Module):
    """A dense layer on each frame and on the mean frame, with layer normalisation, GELU and dropout."""

    def __init__(self, width: int, size: int, dropout: float) -> None:
        super().__init__()
        self.frame, self.context = nn.Linear(width, size), nn.Linear(width, size, bias=False)
        self.activation = nn.Sequential(nn.LayerNorm(size), nn.GELU(), nn.Dropout(dropout))

    def forward(self, frames: Tensor, mask: Tensor) -> Tensor:
        outputs: Tensor = self.activation(self.frame(frames) + self.context(_masked_mean(frames, mask))[:, None])
        return outputs


class OwnEncoderNetwork(nn.Module):
    """A user's encoder on the joined features, the mean of its outputs, and a linear layer."""

    def __init__(self, encoder: nn.Module, widths: Widths, num_classes: int, trial_steps: int) -> None:
        super().__init__()
        self.features, self.encoder = list(widths), encoder
        self.classifier = nn.Linear(own_encoder.output_size(encoder, [sum(widths.values())], trial_steps), num_classes)

    def forward(self, batch: Batch) -> Tensor:
        frames, lengths = joined_frames(batch, self.features)
        outputs = own_encoder.encode(self.encoder, {"x": frames, "x_lengths": lengths}, "x")
        logits: Tensor = self.classifier(sequence_pool(outputs, "average"))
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


def make_network(
    encoder: nn.Module | None, options: Mapping[str, Any], widths: Widths, num_classes: int, spec: Spec
) -> nn.Module:
    """The network around a user's encoder or, without one, the network that the options name."""
    if encoder is not None:
        return OwnEncoderNetwork(encoder, widths, num_classes, _usual_length(spec, next(iter(widths))))
    name = options["encoder"]
    given = {option: options[option] for option in NETWORK_OPTIONS[name] if options[option] is not None}
    if name in _POOLING_LAYERS:
        return FrameNetwork(name, widths, num_classes, **given)
    if name == "attention":
        return AttentionNetwork(widths, num_classes, **given)
    return MeanNetwork(widths, num_classes, **given)


def _usual_length(spec: Spec, feature: str) -> int:
    if len(spec["fields"][feature]["shape"]) < 2:
        return 1
    return spec.get("protocol", {}).get("num_segments") or _USUAL_FRAMES.get(spec.get("task", ""), 100)


def _masked_mean(frames: Tensor, mask: Tensor) -> Tensor:
    return ((mask / mask.sum(1, keepdim=True)).to(frames.dtype)[:, None] @ frames).squeeze(1)


def _mean(batch: Batch, name: str) -> Any:
    field = batch[name]
    if isinstance(field, Ragged):
        return sequence_pool(field, "average")
    if is_video_level(field):
        return field
    return _masked_mean(field, Frames(batch, name).mask())


def _he_normal(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear):
        nn.init.kaiming_normal_(layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
