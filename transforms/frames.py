"""One view of a field's frames, whether it is ragged or padded, so that each speech transform is written once."""

from typing import Any

import torch
from torch import Tensor

from batchwell.batch import Batch, Ragged, get_field
from batchwell.offsets import length_mask, locate_rows, move


class Frames:
    """The frames of one field as rows, padding included.

    A padded field, which never waits for the device, is `[B, T, ...]`, beside its `_lengths` or `_mask`. With
    neither, all its frames are real.

    Attributes:
        values: The frames, `[N, ...]`.
        lengths: Each utterance's number of real frames, `[B]`.
    """

    def __init__(self, batch: Batch, name: str) -> None:
        self._batch, self._name, self._field = batch, name, get_field(batch, name)
        if isinstance(self._field, Ragged) and len(self._field.offsets) == 1:
            self.values, self.lengths, self._offsets = self._field.values, self._field.lengths, self._field.offsets[0]
        elif isinstance(self._field, Tensor) and self._field.ndim >= 2:
            self.values, self.lengths = self._field.flatten(0, 1), self._padded_lengths()
            self._offsets = torch.arange(len(self._field) + 1, device=self._field.device) * self._field.shape[1]
        else:
            raise TypeError(f"Expected {name!r} to be a Ragged of one level or a tensor [B, T, ...].")

    def locate(self) -> tuple[Tensor, Tensor]:
        """Each row's utterance, and its step within that utterance."""
        return locate_rows(self._offsets, len(self.values))

    def gather(self, owners: Tensor, steps: Tensor) -> Tensor:
        """Returns `[N, K, ...]`: for each of N utterance numbers, the frames at K steps of that utterance."""
        rows = self._offsets[owners, None] + steps
        return self.values.index_select(0, rows.view(-1)).view(*rows.shape, *self.values.shape[1:])

    def replace(self, values: Tensor, fill: float = 0) -> Batch:
        """A copy of the batch in which the field holds these rows, and `fill` at its padding."""
        return {**self._batch, self._name: self.arrange(values, fill)}

    def arrange(self, values: Tensor, fill: float = 0) -> Ragged | Tensor:
        """Gives one value a row the form of the field."""
        if isinstance(self._field, Ragged):
            return Ragged(values, self._field.offsets)
        padded = values.reshape(*self._field.shape[:2], *values.shape[1:])
        real = length_mask(self.lengths, padded.shape[1])
        return padded.masked_fill(~real.view(*real.shape, *[1] * (padded.ndim - 2)), fill)

    def longest(self) -> int:
        """The number of steps of the field when padded."""
        return self._field.longest()[0] if isinstance(self._field, Ragged) else int(self._field.shape[1])

    def padded(self, fill: float = 0) -> Tensor:
        """The field as `[B, T, ...]`, with `fill` at its padding."""
        field = self.arrange(self.values, fill)
        return field.to_padded(fill)[0] if isinstance(field, Ragged) else field

    def _padded_lengths(self) -> Tensor:
        size, steps = self._field.shape[:2]
        lengths: Tensor | None = self._batch.get(f"{self._name}_lengths")
        mask: Tensor | None = self._batch.get(f"{self._name}_mask")
        if (mask is not None and mask.shape != (size, steps)) or (lengths is not None and lengths.shape != (size,)):
            raise ValueError(
                f"{self._name!r} has shape {list(self._field.shape)}, which is not [B, T, ...] by its lengths or mask. "
                "Put Transpose last."
            )
        if lengths is not None:
            return lengths
        return torch.full((size,), steps, device=self._field.device) if mask is None else mask.count_nonzero(1)


def constant(values: Any, like: Tensor) -> Tensor:
    """Puts a small table beside `like`, in its dtype, without waiting for the device."""
    return move(torch.as_tensor(values, dtype=like.dtype), like.device)
