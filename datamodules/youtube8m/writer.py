"""Writing your own features as shards."""

import glob
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from batchwell.datamodules.youtube8m.options import wanted_features
from batchwell.datamodules.youtube8m.records import frame_count_fault, serialize_video
from batchwell.datamodules.youtube8m.tfrecord import MAX_PAYLOAD_BYTES, frame_record
from batchwell.errors.arguments import whole_number
from batchwell.saving.whole_files import write_whole


def write_shards(
    folder: str | Path, videos: Iterable[Mapping[str, Any]], *, split: str = "train", videos_per_shard: int = 1024
) -> list[Path]:
    """Writes videos as `train0000.tfrecord` and so on, for `YouTube8MDataModule(folder, features=[...])` to read.

    It holds one video at a time. If any is refused, no shard is left behind.

    Args:
        folder: Where to write. It must not hold shards of this split already.
        videos: Each has an `id`, optionally its `labels` as class numbers, and one or more features. Those are frames
            `[T, width]` of floats or of quantized uint8, or else one vector `[width]` for the whole video.
        split: How the files' names start: `train`, `validate` or `test` for the default options.
        videos_per_shard: The most videos in one file.

    Returns:
        The files.
    """
    root, size = Path(folder).expanduser(), whole_number("videos_per_shard", videos_per_shard)
    if taken := next(root.glob(f"{glob.escape(split)}[0-9]*.tfrecord"), None):
        raise FileExistsError(f"{taken} exists already. Write to another folder, or remove that split's shards.")
    shapes: dict[str, str] = {}
    records = (_record(video, f"Video {number}", shapes) for number, video in enumerate(videos))
    paths: list[Path] = []
    with ExitStack() as renames:
        for first in records:
            paths.append(root / f"{split}{len(paths):04d}.tfrecord")
            with renames.enter_context(write_whole(paths[-1])).open("wb") as file:
                file.writelines(chain([first], islice(records, size - 1)))
    if not paths:
        raise ValueError("There are no videos to write.")
    return paths


def _record(video: Mapping[str, Any], place: str, first_shapes: dict[str, str]) -> bytes:
    try:
        if not isinstance(video, Mapping) or "id" not in video or not video.keys() - {"id", "labels"}:
            raise ValueError("expected a dict with 'id' and at least one feature")
        names = wanted_features([name for name in video if name not in ("id", "labels")])
        features, labels = {name: _feature(name, video[name]) for name in names}, _array(video.get("labels", ()))
        if labels.ndim != 1 or (labels.size and (labels.dtype.kind not in "iu" or labels.min() < 0)):
            raise ValueError(f"labels must be a list of class numbers from 0, not {labels!r:.80}")
        if len(np.unique(labels)) < len(labels):
            raise ValueError("labels repeats a class; expected class numbers, not a multi-hot vector")
        if len({values.ndim for values in features.values()}) > 1:
            raise ValueError("some features are frames and some are vectors; expected one kind")
        if fault := frame_count_fault({name: len(each) for name, each in features.items() if each.ndim == 2}):
            raise ValueError(fault)
        shapes = {name: f"{each.dtype} [{'T, ' * (each.ndim - 1)}{each.shape[-1]}]" for name, each in features.items()}
        first_shapes.update(first_shapes or shapes)
        if shapes != first_shapes:
            raise ValueError(f"it has {shapes}, but the first video has {first_shapes}")
        payload = serialize_video(str(video["id"]), labels.tolist(), features)
        if len(payload) > MAX_PAYLOAD_BYTES:
            raise ValueError(f"it takes {len(payload):,} bytes, over the limit of {MAX_PAYLOAD_BYTES:,}")
    except ValueError as fault:
        raise ValueError(f"{place}: {str(fault).removesuffix('.')}.") from None
    return frame_record(payload)


def _feature(name: str, given: Any) -> NDArray[Any]:
    values = _array(given)
    if values.ndim not in (1, 2) or not values.shape[-1] or values.dtype.kind not in "biuf":
        raise ValueError(f"{name!r} is {values.dtype} {list(values.shape)}; expected numbers [T, width] or [width]")
    if values.dtype == np.uint8 and values.ndim == 2:
        return values
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    if not np.isfinite(values).all():
        raise ValueError(f"{name!r} holds a value that is not finite in float32")
    return values


def _array(given: Any) -> NDArray[Any]:
    if isinstance(given, Tensor):
        return (given.float() if given.is_floating_point() else given).numpy(force=True)
    return np.asarray(given)
