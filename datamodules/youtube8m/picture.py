"""A picture of a YouTube-8M batch."""

import textwrap
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from batchwell.batch.containers import Batch, Ragged
from batchwell.batch.frames import Frames
from batchwell.transforms.video import Dequantize

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage

_NUM_FRAME_LEVEL_VIDEOS = 4
_NUM_VIDEO_LEVEL_VIDEOS = 12


def draw_videos(batch: Batch, figure: "Figure", features: list[str], class_names: list[str] | None) -> None:
    """Draws the first videos' features as heat maps, beside their ids and classes."""
    frame_level = isinstance(batch[features[0]], Ragged) or batch[features[0]].ndim == 3
    count = min(len(batch["id"]), _NUM_FRAME_LEVEL_VIDEOS if frame_level else _NUM_VIDEO_LEVEL_VIDEOS)
    figure.set_size_inches(9, 0.9 + count * (1.15 if frame_level else 0.3))
    columns = {name: _frames(batch, name, count) if frame_level else [batch[name][:count]] for name in features}
    widths = [panels[0].shape[-1] ** 0.75 for panels in columns.values()]
    grid = figure.subplots(
        count if frame_level else 1, len(columns), width_ratios=widths, sharex="col", sharey=True, squeeze=False
    )
    captions = [_caption(batch, row, class_names, 80 if frame_level else 40) for row in range(count)]
    for column, (name, panels) in enumerate(columns.items()):
        for axes, values in zip(grid[:, column], panels, strict=True):
            image = _heat_map(axes, values)
        grid[-1, column].set_xlabel(f"{name} feature" if frame_level else f"mean {name}", parse_math=False)
    grid[0, 0].set_ylim(max(map(len, panels)) - 0.5, -0.5)  # shorter videos leave their padding grey
    # Names are the user's text, in which a dollar sign starts no formula.
    if frame_level:
        for axes, caption in zip(grid[:, 0], captions, strict=True):
            axes.set_title(caption, loc="left", fontsize=10, parse_math=False)
            axes.set_ylabel("frame")
            axes.locator_params("y", integer=True, nbins=3)
    else:
        grid[0, 0].set_yticks(range(count), captions, parse_math=False)
    figure.colorbar(image, ax=grid, aspect=35, pad=0.015, ticks=range(-2, 3)).ax.tick_params(labelsize=8)


def _heat_map(axes: "Axes", values: Tensor) -> "AxesImage":
    axes.tick_params(labelsize=8)
    axes.set_facecolor("0.85")
    return axes.imshow(values.float().numpy(), aspect="auto", cmap="RdBu_r", vmin=-2, vmax=2, interpolation="nearest")


def _frames(batch: Batch, name: str, count: int) -> list[Tensor]:
    frames = Frames(batch, name).ragged().select(slice(count))
    return (Dequantize(name)({name: frames})[name] if frames.values.dtype == torch.uint8 else frames).to_list()


def _caption(batch: Batch, row: int, class_names: list[str] | None, width: int) -> str:
    classes = batch["labels"][row].nonzero().flatten().tolist() if "labels" in batch else []
    names = ", ".join(class_names[number] if class_names else f"class {number}" for number in classes)
    return textwrap.shorten(f"{batch['id'][row]}: {names}" if names else batch["id"][row], width, placeholder=" ...")
