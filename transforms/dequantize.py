"""Turns YouTube-8M's bytes back into the floats that they stand for."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from batchwell.batch import Batch, Ragged
from batchwell.buffers import recycled_empty
from batchwell.offsets import length_mask


class Dequantize:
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
        minimum: float = -2.0,
        maximum: float = 2.0,
        pad: bool = False,
    ) -> None:
        if not minimum < maximum:
            raise ValueError(f"Dequantize needs minimum < maximum, got {minimum} and {maximum}.")
        self.fields = [fields] if isinstance(fields, str) else list(fields)
        self.scale = (maximum - minimum) / 255
        self.bias = (maximum - minimum) / 512 + minimum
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
            if name not in batch:
                raise ValueError(f"Dequantize needs a field {name!r}, but the batch has {list(batch)}.")
            field = batch[name]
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
        values = recycled_empty(quantized.shape, torch.float32).copy_(quantized) if quantized.is_cpu else quantized
        bias = torch.full((), self.bias, dtype=torch.float32, device=values.device)
        values = torch.add(bias, values, alpha=self.scale, out=values if values.is_cpu else None)
        if mask is None:
            return values
        return values.masked_fill_(~mask.view(*mask.shape, *[1] * (values.ndim - mask.ndim)), 0)

    def _padded(self, field: Ragged, size: int) -> Tensor:
        if not field.values.is_cpu:
            return self._dense(*field.to_padded(sizes=[size]))
        # Video by video, the floats are still in the processor's cache when they are scaled.
        padded = recycled_empty((field.batch_size, size, *field.values.shape[1:]), torch.float32)
        bias = torch.tensor(self.bias, dtype=torch.float32)
        for row, (start, stop) in zip(padded, pairwise(field.offsets[0].tolist()), strict=True):
            frames = row[: stop - start].copy_(field.values[start:stop])
            torch.add(bias, frames, alpha=self.scale, out=frames)
            row[stop - start :].zero_()
        return padded
