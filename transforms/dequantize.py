"""Turns YouTube-8M's bytes back into the floats that they stand for."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchwell.batch import Batch, Ragged, get_field
from batchwell.buffers import recycled_empty
from batchwell.offsets import length_mask
from batchwell.quantization import MAXIMUM, MINIMUM, scale_and_bias
from batchwell.transforms.compose import BatchTransform

_CACHED_ELEMENTS = 1 << 18  # so few floats are still in the processor's cache when they are scaled
_THREAD_ELEMENTS = 1 << 21  # the least work that is worth a thread

_Job = tuple[NDArray[np.uint8], NDArray[np.float32]]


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
            values = recycled_empty(quantized.shape, torch.float32)
            source, target = quantized.numpy().reshape(-1), values.numpy().reshape(-1)
            pieces = [slice(start, start + _THREAD_ELEMENTS) for start in range(0, len(source), _THREAD_ELEMENTS)]
            self._convert([(source[piece], target[piece]) for piece in pieces])
        else:
            values = torch.add(quantized.new_full((), self.bias, dtype=torch.float32), quantized, alpha=self.scale)
        if mask is None:
            return values
        return values.masked_fill_(~mask.view(*mask.shape, *[1] * (values.ndim - mask.ndim)), 0)

    def _padded(self, field: Ragged, size: int) -> Tensor:
        if not field.values.is_cpu:
            return self._dense(*field.to_padded(sizes=[size]))
        padded = recycled_empty((field.batch_size, size, *field.values.shape[1:]), torch.float32)
        sequences = np.split(field.values.numpy(), field.offsets[0][1:].tolist())
        self._convert([(frames.ravel(), row.ravel()) for frames, row in zip(sequences, padded.numpy(), strict=False)])
        return padded

    def _convert(self, jobs: list[_Job]) -> None:
        """Fills each target from its source, and then with zeros.

        This is NumPy on plain threads, as torch would put an OpenMP barrier after each small step, and those take
        milliseconds whenever another thread, such as a reader, holds one of the cores.
        """
        scale, bias = np.float32(self.scale), np.float32(self.bias)

        def convert(share: list[_Job]) -> None:
            for source, target in share:
                for start in range(0, len(source), _CACHED_ELEMENTS):
                    piece = source[start : start + _CACHED_ELEMENTS]
                    floats = target[start : start + len(piece)]
                    floats[:] = piece  # the cast hides in the wait for memory; inside the product it would not
                    floats *= scale
                    floats += bias
                target[len(source) :].view(np.uint8).fill(0)

        count = min(torch.get_num_threads(), sum(target.size for _, target in jobs) // _THREAD_ELEMENTS)
        if count < 2:
            convert(jobs)
            return
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(convert, [jobs[first::count] for first in range(count)]))
