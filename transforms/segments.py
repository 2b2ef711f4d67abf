"""Stratified sampling of a fixed number of frames from each video."""

from collections.abc import Sequence

import torch
from torch import Tensor

from batchwell.batch.buffers import recycled_empty
from batchwell.batch.containers import Batch, Ragged
from batchwell.batch.devices import move
from batchwell.errors.arguments import whole_number
from batchwell.transforms.compose import RandomTransform
from batchwell.transforms.noise import Noise


class SampleSegments(RandomTransform):
    """Cuts each sequence into equal segments and draws one frame from each, the same one in every field.

    Of n frames, segment i takes frame `floor((i + u) * n / num_segments)` for a uniform u, so short sequences repeat
    frames. The fields are `Ragged` before and after.

    Args:
        num_segments: The length of every result.
        fields: Ragged fields whose sequences have the same lengths.
    """

    def __init__(self, num_segments: int, fields: str | Sequence[str] = ("rgb", "audio")) -> None:
        self.num_segments = whole_number("num_segments", num_segments)
        self.fields = [fields] if isinstance(fields, str) else list(fields)

    def __call__(self, batch: Batch, noise: Noise) -> Batch:
        offsets = self._shared_offsets(batch)
        lengths = offsets.diff()[:, None]
        # In float32, a draw next to a segment's border could land on the wrong side of it.
        positions = noise.uniform(self.num_segments).double().cpu() + torch.arange(self.num_segments)
        frames = (positions * (lengths.double() / self.num_segments)).long().minimum(lengths - 1)
        rows = (offsets[:-1, None] + frames).flatten()
        sampled_offsets = torch.arange(len(offsets)) * self.num_segments
        return batch | {name: _take(batch[name].values, rows, sampled_offsets) for name in self.fields}

    def _shared_offsets(self, batch: Batch) -> Tensor:
        for name in self.fields:
            if not isinstance(batch.get(name), Ragged) or len(batch[name].offsets) != 1:
                raise ValueError(
                    f"SampleSegments needs {name!r} as a Ragged of one level: frame-level data, before any padding."
                )
        offsets: list[Tensor] = [batch[name].offsets[0].cpu() for name in self.fields]
        if not all(torch.equal(offsets[0], other) for other in offsets[1:]):
            raise ValueError(f"SampleSegments needs the same lengths in each of {self.fields}.")
        if (offsets[0].diff() == 0).any():
            raise ValueError("SampleSegments cannot draw frames from an empty sequence.")
        return offsets[0]


def _take(values: Tensor, rows: Tensor, offsets: Tensor) -> Ragged:
    out = recycled_empty((len(rows), *values.shape[1:]), values.dtype) if values.is_cpu else None
    taken = torch.index_select(values, 0, move(rows, values.device), out=None if values.requires_grad else out)
    return Ragged(taken, (move(offsets, values.device),))
