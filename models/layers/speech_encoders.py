"""Encoders from frames of speech to one vector per frame. Padding never reaches a real frame."""

from collections.abc import Sequence
from math import prod

from torch import Tensor, nn

from batchwell.batch import Ragged
from batchwell.models.layers.lstm import SequenceLSTM
from batchwell.offsets import length_mask, locate_rows

_KERNEL = (5, 3)  # frames by bins
_POOLED_BINS = 3


class LSTMSpeechEncoder(nn.Module):
    """Stacked bidirectional LSTMs (Graves et al. 2013), without peepholes.

    Args:
        frame_shape: The shape of a frame, which is flattened.
        hidden_size: The width of each direction.
        num_layers: The number of layers.
        dropout: The dropout after each layer.
    """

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
    """Convolutions over time and frequency, then two dense layers, after Zhang et al. 2016, with PReLU for maxout.

    Frequency is pooled once, after the first convolution, and time never.

    Args:
        frame_shape: `[channels, bins]`, as `ConvReshape` gives.
        hidden_size: The width of the dense layers.
        num_layers: The number of convolutions.
        channels: The feature maps of each.
        dropout: The dropout after each layer but the first.
    """

    def __init__(
        self, frame_shape: Sequence[int], hidden_size: int, num_layers: int, channels: int, dropout: float
    ) -> None:
        super().__init__()
        if len(frame_shape) != 2:
            raise ValueError(
                f"The conv encoder needs frames of [channels, bins], but they have shape {list(frame_shape)}. "
                "Add ConvReshape to the data's device_transforms."
            )
        self.convolutions = nn.ModuleList()
        for layer in range(num_layers):
            convolution = nn.Conv2d(channels if layer else frame_shape[0], channels, _KERNEL, padding="same")
            # PyTorch's default shrinks the signal at every layer, and a stack of ten then barely learns.
            nn.init.kaiming_normal_(convolution.weight, a=0.25)
            last = nn.Dropout(dropout) if layer else nn.MaxPool2d((1, _POOLED_BINS), ceil_mode=True)
            self.convolutions.append(nn.Sequential(convolution, nn.PReLU(channels), last))
        self.dense = nn.Sequential()
        for width in (channels * -(-frame_shape[1] // _POOLED_BINS), hidden_size):
            self.dense.extend([nn.Linear(width, hidden_size), nn.PReLU(hidden_size), nn.Dropout(dropout)])
        self.output_size = hidden_size

    def forward(self, frames: Ragged, max_length: int | None = None) -> Ragged:
        """Maps values `[N, channels, bins]` to `[N, output_size]`. `max_length` bounds the lengths."""
        maps: Tensor = frames.to_padded(sizes=None if max_length is None else [max_length])[0].transpose(1, 2)
        real = length_mask(frames.lengths, maps.shape[2])[:, None, :, None]
        for convolution in self.convolutions:
            maps = convolution(maps) * real  # so that the next layer sees zeros there, as past the batch's end
        owners, steps = locate_rows(frames.offsets[0], frames.values.shape[0])
        return Ragged(self.dense(maps.transpose(1, 2)[owners, steps].flatten(1)), frames.offsets)
