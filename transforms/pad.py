"""Turns ragged fields into padded tensors with lengths and masks."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from batchwell.batch.containers import Batch, Ragged
from batchwell.transforms.compose import BatchTransform

IGNORED_LABEL = -100  # the default ignore_index of PyTorch's losses


class Pad(BatchTransform):
    """Replaces a ragged field ``x`` by ``x`` ``[B, T, ...]``, ``x_lengths`` ``[B]`` and ``x_mask`` ``[B, T]``.

    Two levels give ``[B, S, T, ...]``, ``[B, S]`` and ``[B, S, T]``. The mask is true on real items.

    Args:
        fields: The fields to pad; by default every ragged one.
        fill: The value of the padding, by field. Others get 0, except that ``frame_labels`` gets -100.
    """

    def __init__(self, fields: str | Sequence[str] | None = None, *, fill: Mapping[str, float] | None = None) -> None:
        self.fields = [fields] if isinstance(fields, str) else fields
        self.fill = {"frame_labels": IGNORED_LABEL, **(fill or {})}

    def __call__(self, batch: Batch) -> Batch:
        return self._pad(batch, {})

    def sized_for(self, host_batch: Batch) -> Callable[[Batch], Batch]:
        """This step, with its sizes read from the batch before it moves, so that it need not wait for the device."""
        sizes = {name: value.longest() for name, value in host_batch.items() if isinstance(value, Ragged)}
        return partial(self._pad, sizes=sizes)

    def _pad(self, batch: Batch, sizes: Mapping[str, Sequence[int]]) -> Batch:
        ragged = [name for name, value in batch.items() if isinstance(value, Ragged)]
        padded = dict(batch)
        wanted = ragged if self.fields is None else self.fields
        for name in wanted:
            if name not in ragged:
                raise ValueError(f"Pad needs a ragged field {name!r}, but the ragged fields are {ragged}.")
            for derived in (f"{name}_lengths", f"{name}_mask"):
                if derived in batch:
                    raise ValueError(f"Padding {name!r} would overwrite the field {derived!r}. Rename that field.")
            field: Ragged = batch[name]
            padded[name], mask = field.to_padded(self.fill.get(name, 0), sizes.get(name))
            padded[f"{name}_lengths"] = field.lengths if len(field.offsets) == 1 else mask.sum(-1)
            padded[f"{name}_mask"] = mask
        return padded
