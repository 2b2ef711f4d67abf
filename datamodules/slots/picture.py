"""A picture of a batch of slots: one row per example, one panel per slot."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from batchwell.batch.containers import Batch, Ragged, Sparse, select_examples
from batchwell.batch.frames import without_padding
from batchwell.batch.offsets import offsets_at, row_owners
from batchwell.transforms.slot import Slot

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_EXAMPLES = 16


def draw_slots(batch: Batch, slots: Mapping[str, Slot], figure: "Figure") -> None:
    """Draws the first examples. Texts and single numbers label the rows."""
    count = min(len(batch["index"]), _MAX_EXAMPLES)
    fields = {name: select_examples(without_padding(batch, name), slice(count)) for name in slots if name in batch}
    labels = {
        name: field for name, field in fields.items() if isinstance(field, list) or getattr(field, "ndim", 0) == 1
    }
    panels = {name: field for name, field in fields.items() if name not in labels}
    figure.set_size_inches(2 + 5 * max(len(panels), 1), 1.2 + 0.32 * count)
    axes = figure.subplots(1, max(len(panels), 1), sharey=True, squeeze=False)[0]
    for panel, (name, field) in zip(axes, panels.items(), strict=False):
        panel.set_title(name, parse_math=False)
        panel.spines[["top", "right"]].set_visible(False)
        if isinstance(field, Sparse):
            _draw_sparse(panel, field)
        elif isinstance(field, Ragged):
            _draw_sequences(panel, field)
        elif field.ndim == 3 or (field.ndim == 4 and field.shape[1] in (1, 3)):
            _draw_images(panel, field.float())
        else:
            _draw_matrix(panel, field.flatten(1), "feature", "value")
    rows = [" · ".join(_label(field[row]) for field in labels.values()) for row in range(count)]
    axes[0].set_yticks(range(count), rows if labels else batch["index"][:count].tolist(), parse_math=False)
    axes[0].set_ylabel(" · ".join(labels) or "index", parse_math=False)
    axes[0].set_ylim(count - 0.5, -0.5)


def _label(value: Any) -> str:
    return f"{value.item():.7g}" if isinstance(value, Tensor) else str(value)[:24]


def _draw_sparse(panel: "Axes", rows: Sparse) -> None:
    examples = row_owners(offsets_at((*rows.offsets, rows.row_offsets), 0), len(rows.indices))
    panel.scatter(rows.indices.numpy(), examples.numpy(), marker="|")
    panel.set(xlabel="column", xlim=(-0.5, rows.num_columns - 0.5))


def _draw_sequences(panel: "Axes", sequences: Ragged) -> None:
    values = sequences.values.double()
    steps = values.flatten(1).norm(dim=1) if values.ndim > 1 else values
    padded, _ = Ragged(steps, (offsets_at(sequences.offsets, 0),)).to_padded(torch.nan)
    _draw_matrix(panel, padded, "step", "norm" if values.ndim > 1 else "value")


def _draw_matrix(panel: "Axes", matrix: Tensor, axis: str, unit: str) -> None:
    panel.set_xlabel(axis)
    if matrix.numel():
        edges = [np.arange(size + 1) - 0.5 for size in reversed(matrix.shape)]
        panel.figure.colorbar(panel.pcolormesh(*edges, matrix.double().numpy()), ax=panel, label=unit)
        panel.hlines(edges[1], -0.5, matrix.shape[1] - 0.5, color="white", linewidth=3)


def _draw_images(panel: "Axes", images: Tensor) -> None:
    images = (images - images.min()) / (images.max() - images.min()).clamp(min=1e-12)
    images = images if images.ndim == 3 else images.permute(0, 2, 3, 1).squeeze(3)
    for row, image in enumerate(images.numpy()):
        panel.imshow(
            image, cmap="gray", vmin=0, vmax=1, extent=(0, image.shape[1] / len(image), row + 0.47, row - 0.47)
        )
    panel.set_xticks([])
