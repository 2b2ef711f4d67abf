"""Draws a batch of speech: filterbanks under their phones."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from batchwell.batch import Batch, Ragged
from batchwell.transforms.frames import Frames

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_UTTERANCES = 3
_MAX_TRANSCRIPT_SYMBOLS = 48


def draw_utterances(batch: Batch, figure: "Figure", phones: Sequence[str], options: Mapping[str, Any]) -> None:
    """Draws the first utterances, each with its phone boundaries if it has an alignment, else its transcript."""
    features, labels = Frames(batch, "features"), Frames(batch, "phonemes")
    count = min(len(features.lengths), _MAX_UTTERANCES)
    figure.set_size_inches(11, 0.4 + 1.9 * count)
    rows = figure.subplots(count, 1, sharex=True, squeeze=False)[:, 0]
    frames, transcripts, positions = features.padded().flatten(2).float(), labels.padded(), _positions(batch)
    first = int(options.get("energy", 0))
    shown = frames[:count, :, first : first + options.get("num_bins", frames.shape[2])]
    for row, axes in enumerate(rows):
        length = int(features.lengths[row])
        image = shown[row, :length].T
        low, high = image.quantile(torch.tensor([0.02, 0.998])).tolist()
        extent = (0, length, 0, len(image))
        axes.imshow(image.numpy(), origin="lower", aspect="auto", cmap="magma", vmin=low, vmax=high, extent=extent)
        axes.set_ylabel("mel bin" if "num_bins" in options else "feature")
        axes.set_title(batch["id"][row], loc="left", fontsize=9, fontweight="bold", parse_math=False)
        axes.spines[:].set_visible(False)
        symbols = [phones[label] for label in transcripts[row, : labels.lengths[row]].tolist()]
        if positions is None:
            text = " ".join(symbols[:_MAX_TRANSCRIPT_SYMBOLS]) + " ..." * (len(symbols) > _MAX_TRANSCRIPT_SYMBOLS)
            axes.set_title(text, loc="right", fontsize=8, parse_math=False)
        else:
            _draw_boundaries(axes, positions[row, :length], symbols)
    rows[-1].set(xlabel="frame", xlim=(0, int(features.lengths[:count].max())))


def _positions(batch: Batch) -> Tensor | None:
    """Each frame's label position, `[B, T]`, negative where it has none."""
    alignment = batch.get("alignment")
    if isinstance(alignment, Ragged):
        return alignment.to_padded(-1)[0]
    return None if alignment is None else torch.where(alignment.any(2), alignment.argmax(2), -1)


def _draw_boundaries(axes: "Axes", positions: Tensor, symbols: list[str]) -> None:
    runs, lengths = positions.unique_consecutive(return_counts=True)
    ends = lengths.cumsum(0)
    axes.vlines(ends[:-1].numpy(), 0, 1, transform=axes.get_xaxis_transform(), colors="white", linewidth=0.6, alpha=0.7)
    top = axes.secondary_xaxis("top")
    names = [symbols[position] for position in runs[runs >= 0].tolist()]
    top.set_xticks((ends - lengths / 2)[runs >= 0].numpy(), names, fontsize=8, parse_math=False)
    top.tick_params(length=0, pad=2)
    top.spines[:].set_visible(False)
