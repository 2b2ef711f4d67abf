"""Turns YouTube-8M's bytes back into the floats that they stand for."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from batchwell.batch.containers import Batch, Ragged, get_field
from batchwell.batch.offsets import Array, expand_to_ndim, length_mask
from batchwell.batch.quantization import MAXIMUM, MINIMUM, scale_and_bias
from batchwell.batch.rows import Conversion, gather_sequences
from batchwell.transforms.compose import BatchTransform

_PIECE_VALUES = 1 << 18  # a dense field is converted in pieces, which threads can share


class Dequantize(BatchTransform):
    """Maps each byte to float32 `byte * range / 255 + range / 512 + minimum`, where `range = maximum - minimum`.

    A field may be a tensor or `Ragged`. Where a padded field `x` comes with `x_mask`, its padding becomes exactly 0.

    Args:
        fields: The uint8 fields.
        minimum: The bottom of the quantized range.
        maximum: Its top.
        pad: Also pad ragged fields as `Pad` does, which in one pass is several times faster than in two.
    """

    def __init__(
        self,
        fields: str | Sequence[str] = ("rgb", "audio"),
        *,
        minimum: float = MINIMUM,
        maximum: float = MAXIMUM,
        pad: bool = False,
    ) -> None:
        if not minimum < maximum:
            raise ValueError(f"Dequantize needs minimum < maximum, got {minimum} and {maximum}.")
        self.fields = [fields] if isinstance(fields, str) else list(fields)
        self.scale, self.bias = scale_and_bias(minimum, maximum)
        self.pad = pad

    def __call__(self, batch: Batch) -> Batch:
        return self._apply(batch, {})

    def sized_for(self, host_batch: Batch) -> Callable[[Batch], Batch]:
        """This step, with its sizes read from the batch before it moves, so that it need not wait for the device."""
        ragged = [name for name in self.fields if self.pad and isinstance(host_batch.get(name), Ragged)]
        return partial(self._apply, longest={name: host_batch[name].longest()[0] for name in ragged})

    def _apply(self, batch: Batch, longest: Mapping[str, int]) -> Batch:
        result = dict(batch)
        for name in self.fields:
            field = get_field(batch, name)
            dtype = (field.values if isinstance(field, Ragged) else field).dtype
            if dtype != torch.uint8:
                raise TypeError(f"Dequantize takes uint8, but {name!r} is {dtype}. Is it dequantized already?")
            if not isinstance(field, Ragged):
                result[name] = self._dense(field, batch.get(f"{name}_mask"))
            elif not self.pad:
                result[name] = field.map(self._dense)
            elif len(field.offsets) > 1:
                raise ValueError(f"Dequantize pads one level, but {name!r} has two. Follow it with Pad instead.")
            else:
                size = longest[name] if name in longest else field.longest()[0]
                lengths = result[f"{name}_lengths"] = field.lengths
                result[f"{name}_mask"] = length_mask(lengths, size)
                result[name] = self._padded(field, size)
        return result

    def _dense(self, quantized: Tensor, mask: Tensor | None = None) -> Tensor:
        if quantized.is_cpu:
            starts = np.arange(0, quantized.numel(), _PIECE_VALUES)
            lengths = np.minimum(quantized.numel() - starts, _PIECE_VALUES)
            values = self._gather(quantized.reshape(-1), starts, lengths).view(quantized.shape)
        else:
            values = torch.add(quantized.new_full((), self.bias, dtype=torch.float32), quantized, alpha=self.scale)
        if mask is None:
            return values
        return values.masked_fill_(~expand_to_ndim(mask, values.ndim), 0)

    def _padded(self, field: Ragged, size: int) -> Tensor:
        if not field.values.is_cpu:
            return self._dense(*field.to_padded(sizes=[size]))
        offsets = field.offsets[0].numpy()
        return self._gather(field.values, offsets[:-1], np.diff(offsets), size)

    def _gather(self, values: Tensor, starts: Array, lengths: Array, size: int | None = None) -> Tensor:
        conversion = Conversion.dequantize(self.scale, self.bias)
        return gather_sequences(values.numpy(), starts, lengths, size=size, conversion=conversion)
