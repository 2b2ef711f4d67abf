"""The contents of a YouTube-8M record, at frame or video level, with the keys of any release since 2017."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from batchwell.datamodules.youtube8m.tf_example import (
    Record,
    decode_floats,
    decode_frames,
    encode_floats,
    encode_frames,
    parse_record,
)

RGB_WIDTH = 1024
AUDIO_WIDTH = 128

Level = Literal["frame", "video"]


class Video(NamedTuple):
    """One video: uint8 frames `[T, 1024]` and `[T, 128]`, or at video level their float32 means."""

    id: str
    labels: Sequence[int]
    rgb: NDArray[Any]
    audio: NDArray[Any]

    @property
    def level(self) -> Level:
        return "frame" if self.rgb.ndim == 2 else "video"


class RecordKind(NamedTuple):
    """What a record's keys say about the data that it belongs to."""

    level: Level
    release: int
    synthetic: bool


def parse_video(payload: bytes | memoryview) -> Video:
    """Reads a record's payload.

    Raises:
        ValueError: It is no sound YouTube-8M record. The caller adds the file and the offset.
    """
    try:
        context, lists = parse_record(payload)
        rgb: NDArray[Any]
        audio: NDArray[Any]
        if "rgb" in lists and "audio" in lists:
            rgb = decode_frames(lists["rgb"], RGB_WIDTH, "rgb")
            audio = decode_frames(lists["audio"], AUDIO_WIDTH, "audio")
            check_frame_counts(len(rgb), len(audio))
        elif "mean_rgb" in context and "mean_audio" in context:
            rgb = decode_floats(context["mean_rgb"].float_list, RGB_WIDTH, "mean_rgb")
            audio = decode_floats(context["mean_audio"].float_list, AUDIO_WIDTH, "mean_audio")
        else:
            raise _unknown_keys_error(sorted([*context, *lists]))
    except DecodeError:
        raise ValueError("the record is no Example or SequenceExample") from None
    id_key = "id" if "id" in context else "video_id"
    if id_key not in context:
        raise _unknown_keys_error(sorted([*context, *lists]))
    ids, labels = context[id_key].bytes_list.value, context["labels"]
    if len(ids) != 1:
        raise ValueError(f"{id_key!r} has {len(ids)} bytes values; expected one")
    classes = labels.int64_list.value[:]
    if not classes and (labels.float_list or labels.bytes_list.value):
        raise ValueError("'labels' holds floats or bytes; expected int64 class numbers")
    return Video(ids[0].decode(), classes, rgb, audio)


def check_frame_counts(rgb_frames: int, audio_frames: int) -> None:
    """Refuses a video that has no frames, or more of one modality than of the other."""
    if rgb_frames != audio_frames:
        raise ValueError(f"the video has {rgb_frames} rgb frames but {audio_frames} audio frames")
    if rgb_frames == 0:
        raise ValueError("the video has no frames")


def record_kind(payload: bytes | memoryview) -> RecordKind:
    """Tells the level and the release from a record's keys."""
    level = parse_video(payload).level
    context, _ = parse_record(payload)
    release = 2019 if "segment_labels" in context else 2018 if "id" in context else 2017
    return RecordKind(level, release, "synthetic" in context)


def serialize_video(video: Video, *, synthetic: bool = False) -> bytes:
    """A payload with the 2018 keys. Made-up videos carry one more key, so that the mark survives any copying."""
    record = Record()
    context, lists = record.context.feature, record.feature_lists.feature_list
    context["id"].bytes_list.value.append(video.id.encode())
    context["labels"].int64_list.SetInParent()
    context["labels"].int64_list.value.extend(video.labels)
    if synthetic:
        context["synthetic"].int64_list.value.append(1)
    if video.level == "frame":
        lists["rgb"], lists["audio"] = encode_frames(video.rgb), encode_frames(video.audio)
    else:
        context["mean_rgb"].float_list = encode_floats(video.rgb)
        context["mean_audio"].float_list = encode_floats(video.audio)
    payload: bytes = record.SerializeToString(deterministic=True)
    return payload


def _unknown_keys_error(keys: list[str]) -> ValueError:
    message = (
        f"the record has the keys {keys[:20]}; YouTube-8M has 'id' or 'video_id', and either the feature lists 'rgb' "
        "and 'audio' or the features 'mean_rgb' and 'mean_audio'"
    )
    if any(key.endswith("inc3") for key in keys):
        message += ". This is the 2016 release, which has no audio and is not supported"
    elif any(key.endswith("/feature/floats") for key in keys):
        message += ". This is the output of MediaPipe's extractor, which only approximates the dataset's features"
    return ValueError(message)
