"""Paddle's YouTube-8M pickles: a list of dicts, or one dict, written by Python 2 or 3."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwell.datamodules.youtube8m.pickles import PickledArray, load_plain
from batchwell.datamodules.youtube8m.records import AUDIO_WIDTH, RGB_WIDTH, frame_count_fault

_REQUIRED_KEYS = ("video", "feature", "audio", "nframes")


class Video(NamedTuple):
    """One video, with uint8 frames `[T, 1024]` and `[T, 128]`."""

    id: str
    labels: Sequence[int]
    rgb: NDArray[np.uint8]
    audio: NDArray[np.uint8]


def read_paddle_videos(data: bytes, on_damage: Callable[[str], None]) -> Iterator[Video]:
    """Yields the videos of a pickle, cut to their `nframes`.

    Args:
        data: The file's contents.
        on_damage: Called with the place and the fault of whatever cannot be read. If it returns, that is left out.
    """
    try:
        content = load_plain(data)
    except ValueError as fault:
        on_damage(str(fault))
        return
    unclaimed_bytes = len(data)
    for number, entry in enumerate(content if isinstance(content, list | tuple) else [content]):
        try:
            video = _video(entry)
        except ValueError as fault:
            on_damage(f"video {number}: {fault}")
            continue
        # A pickle can refer to one array again and again, two bytes at a time.
        unclaimed_bytes -= video.rgb.size + video.audio.size + len(video.labels) + len(video.id)
        if unclaimed_bytes < 0:
            on_damage(f"video {number}: the videos share their data, and add up to more than the file holds")
            return
        yield video


def _video(entry: Any) -> Video:
    if not isinstance(entry, dict):
        raise ValueError(f"found a {type(entry).__name__}; expected a dict with the keys {list(_REQUIRED_KEYS)}")
    fields = {_text(key): value.array if isinstance(value, PickledArray) else value for key, value in entry.items()}
    if not all(key in fields for key in _REQUIRED_KEYS):
        raise ValueError(f"found the keys {sorted(fields)[:20]}; expected {list(_REQUIRED_KEYS)} and 'label'")
    rgb, audio = _frames(fields, "feature", RGB_WIDTH), _frames(fields, "audio", AUDIO_WIDTH)
    count = _plain(fields["nframes"])
    if not isinstance(count, int) or count < 0:
        raise ValueError("'nframes' is no count of frames")
    rgb, audio = rgb[:count], audio[:count]
    if fault := frame_count_fault({"rgb": len(rgb), "audio": len(audio)}):
        raise ValueError(fault)
    if len(rgb) < count:
        raise ValueError(f"'nframes' is {count}, but the video has {len(rgb)} frames")
    labels = _plain(fields.get("label", []))
    if not isinstance(labels, list | tuple) or not all(type(label) is int and abs(label) < 2**63 for label in labels):
        raise ValueError("'label' is no list of class numbers")
    return Video(_text(fields["video"]), labels, rgb, audio)


def _frames(fields: dict[str, Any], key: str, width: int) -> NDArray[np.uint8]:
    frames = fields[key]
    if not isinstance(frames, np.ndarray):
        raise ValueError(f"{key!r} is a {type(frames).__name__}; expected a uint8 array [frames, {width}]")
    if frames.dtype != np.uint8 or frames.shape[1:] != (width,):
        raise ValueError(f"{key!r} is {frames.dtype} {list(frames.shape)}; expected uint8 [frames, {width}]")
    return frames


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) and value.ndim < 2 else value


def _text(value: Any) -> str:
    if not isinstance(value, str | bytes):
        raise ValueError(f"the id is a {type(value).__name__}; expected text")
    return value.decode() if isinstance(value, bytes) else value
