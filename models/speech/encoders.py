"""Encoders from frames of speech to one vector per frame. Padding never reaches a real frame."""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil, prod
from typing import Literal

from torch import Tensor, nn

from batchwell.batch.containers import Ragged
from batchwell.batch.offsets import length_mask, locate_rows
from batchwell.models.layers.lstm import SequenceLSTM
from batchwell.models.layers.quaternion import QuaternionConv2d, QuaternionLinear

EncoderName = Literal["lstm", "conv", "quaternion", "real_twin"]

_KERNEL = (5, 3)  # frames by bins
_POOLED_BINS = 3


class LSTMSpeechEncoder(nn.Module):
    """Stacked bidirectional LSTMs (Graves et al. 2013), without peepholes, on flattened frames."""

    def __init__(self, frame_shape: Sequence[int], hidden_size: int, num_layers: int, dropout: float) -> None:
        super().__init__()
        width = prod(frame_shape)
        self.lstm = SequenceLSTM(width, hidden_size, num_layers=num_layers, bidirectional=True, dropout=dropout)
        self.dropout = nn.Dropout(dropout)
        self.output_size = self.lstm.output_size

    def forward(self, frames: Ragged, max_length: int | None = None) -> Ragged:
        """Maps values `[N, *frame_shape]` to `[N, output_size]`. `max_length` bounds the lengths."""
        outputs: Ragged = self.lstm(frames.map(lambda values: values.flatten(1)), max_length)
        return outputs.map(self.dropout)


class ConvSpeechEncoder(nn.Module):
    """Convolutions over time and frequency, then dense layers, with PReLU. Frequency is pooled once, and time never.

    `widths` are the feature maps of each convolution, and `hidden_sizes` the widths of the dense layers.
    """

    def __init__(
        self, frame_shape: Sequence[int], widths: list[int], hidden_sizes: list[int], dropout: float, quaternion: bool
    ) -> None:
        super().__init__()
        if len(frame_shape) != 2 or (quaternion and frame_shape[0] % 4):
            kind, step = ("quaternion", "ConvReshape(quaternion=True)") if quaternion else ("conv", "ConvReshape")
            raise ValueError(
                f"The {kind} encoder needs frames of [{4 if quaternion else 'channels'}, bins], but they have shape "
                f"{list(frame_shape)}. Add {step} to the data's device_transforms."
            )
        make_convolution = QuaternionConv2d if quaternion else nn.Conv2d
        make_linear = QuaternionLinear if quaternion else nn.Linear
        self.convolutions = nn.ModuleList()
        for layer, (inputs, outputs) in enumerate(pairwise([frame_shape[0], *widths])):
            convolution = make_convolution(inputs, outputs, _KERNEL, padding="same")
            if not quaternion:  # PyTorch's default shrinks the signal at every layer, and a stack of ten barely learns
                nn.init.kaiming_normal_(convolution.weight, a=0.25)
            last = nn.Dropout(dropout) if layer else nn.MaxPool2d((1, _POOLED_BINS), ceil_mode=True)
            self.convolutions.append(nn.Sequential(convolution, nn.PReLU(outputs), last))
        self.dense = nn.Sequential()
        for inputs, outputs in pairwise([widths[-1] * ceil(frame_shape[1] / _POOLED_BINS), *hidden_sizes]):
            self.dense.extend([make_linear(inputs, outputs), nn.PReLU(outputs), nn.Dropout(dropout)])
        self.output_size = hidden_sizes[-1]

    def forward(self, frames: Ragged, max_length: int | None = None) -> Ragged:
        """Maps values `[N, channels, bins]` to `[N, output_size]`. `max_length` bounds the lengths."""
        maps: Tensor = frames.to_padded(sizes=None if max_length is None else [max_length])[0].transpose(1, 2)
        real = length_mask(frames.lengths, maps.shape[2])[:, None, :, None]
        for convolution in self.convolutions:
            maps = convolution(maps) * real  # so that the next layer sees zeros there, as past the batch's end
        owners, steps = locate_rows(frames.offsets[0], frames.values.shape[0])
        return Ragged(self.dense(maps.transpose(1, 2)[owners, steps].flatten(1)), frames.offsets)


def named_encoder(
    name: EncoderName, frame_shape: Sequence[int], hidden_size: int, num_layers: int, channels: int, dropout: float
) -> LSTMSpeechEncoder | ConvSpeechEncoder:
    """One of the built-in encoders. `AcousticModel` describes the arguments."""
    if name == "lstm":
        return LSTMSpeechEncoder(frame_shape, hidden_size, num_layers, dropout)
    if name == "conv":  # after Zhang et al. 2016
        return ConvSpeechEncoder(frame_shape, [channels] * num_layers, [hidden_size] * 2, dropout, quaternion=False)
    widths = [channels] * (1 + num_layers // 2) + [2 * channels] * (num_layers - num_layers // 2)  # Parcollet's
    return ConvSpeechEncoder(frame_shape, widths, [hidden_size] * 3, dropout, quaternion=name == "quaternion")
