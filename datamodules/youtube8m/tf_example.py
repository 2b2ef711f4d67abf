"""TensorFlow's Example and SequenceExample messages, declared here so that TensorFlow is not needed.

One message, `Record`, reads both, as an Example is a SequenceExample with a context alone. Float lists and feature
lists are declared as bytes: protobuf then hands them over whole, and NumPy views them with no object for each frame.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from numpy.typing import NDArray

_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "BytesList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "FloatList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Int64List" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature"
  field { name: "bytes_list" number: 1 type: TYPE_MESSAGE type_name: "BytesList" }
  field { name: "float_list" number: 2 type: TYPE_BYTES }
  field { name: "int64_list" number: 3 type: TYPE_MESSAGE type_name: "Int64List" }
}
message_type {
  name: "FeatureList"
  field { name: "feature" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: "Feature" }
}
message_type {
  name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: "FeatureEntry" }
  nested_type {
    name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_MESSAGE type_name: "Feature" }
  }
}
message_type {
  name: "FeatureLists"
  field { name: "feature_list" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: "FeatureListEntry" }
  nested_type {
    name: "FeatureListEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_BYTES }
  }
}
message_type {
  name: "Record"
  field { name: "context" number: 1 type: TYPE_MESSAGE type_name: "Features" }
  field { name: "feature_lists" number: 2 type: TYPE_MESSAGE type_name: "FeatureLists" }
}
"""

_pool = descriptor_pool.DescriptorPool()  # a private pool cannot clash with TensorFlow's own declarations
_file = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
_pool.Add(_file)
# All of them are held: older protobuf crashes on a message whose class has been garbage-collected.
_classes: dict[str, Any] = {
    each.name: message_factory.GetMessageClass(_pool.FindMessageTypeByName(each.name)) for each in _file.message_type
}
Record, FeatureList, FloatList = (_classes[name] for name in ("Record", "FeatureList", "FloatList"))


def parse_record(payload: bytes | memoryview) -> tuple[Any, Mapping[str, bytes]]:
    """A record's context features, and its feature lists still encoded."""
    record = Record.FromString(payload)
    return record.context.feature, record.feature_lists.feature_list


@cache
def _frame_prefix(width: int) -> bytes:
    """The tags and lengths that stand before each frame of a feature list."""
    encoded: bytes = FeatureList(feature=[{"bytes_list": {"value": [bytes(width)]}}]).SerializeToString()
    return encoded[:-width]


@cache
def _floats_prefix(width: int) -> bytes:
    encoded: bytes = FloatList(value=[0.0] * width).SerializeToString()
    return encoded[: len(encoded) - 4 * width]


def decode_frames(feature_list: bytes, width: int, key: str) -> NDArray[np.uint8]:
    """The frames `[T, width]` of a feature list that has one bytes value per frame."""
    prefix = _frame_prefix(width)
    stride = len(prefix) + width
    if len(feature_list) % stride == 0:
        rows = np.frombuffer(feature_list, np.uint8).reshape(-1, stride)
        if rows[:, : len(prefix)].view(f"V{len(prefix)}").tobytes() == prefix * len(rows):
            return rows[:, len(prefix) :]
    frames = []
    for number, feature in enumerate(FeatureList.FromString(feature_list).feature):
        values = feature.bytes_list.value
        if len(values) != 1 or len(values[0]) != width:
            found = f"values of {[len(value) for value in values[:4]]} bytes" if values else "no bytes"
            raise ValueError(f"frame {number} of {key!r} has {found}; expected one value of {width} bytes")
        frames.append(values[0])
    return np.frombuffer(b"".join(frames), np.uint8).reshape(-1, width)


def decode_float_frames(feature_list: bytes, width: int, key: str) -> NDArray[np.float32]:
    """The frames `[T, width]` of a feature list that has one float list per frame."""
    frames = [decode_floats(frame.float_list, width, key) for frame in FeatureList.FromString(feature_list).feature]
    return np.array(frames, np.float32).reshape(-1, width)


def encode_frames(frames: NDArray[Any]) -> bytes:
    """The feature list for frames `[T, width]` of bytes or floats."""
    if frames.dtype != np.uint8:
        encoded: bytes = FeatureList(feature=[{"float_list": encode_floats(row)} for row in frames]).SerializeToString()
        return encoded
    prefix = np.frombuffer(_frame_prefix(frames.shape[1]), np.uint8)
    return np.hstack([np.tile(prefix, (len(frames), 1)), frames]).tobytes()


def decode_floats(float_list: bytes, width: int, key: str) -> NDArray[np.float32]:
    """The values of a float list: `width` of them, or any number if that is 0."""
    prefix = _floats_prefix(width)
    if width and len(float_list) == len(prefix) + 4 * width and float_list.startswith(prefix):
        return np.frombuffer(float_list, "<f4", width, len(prefix))
    values = FloatList.FromString(float_list).value
    if width and len(values) != width:
        raise ValueError(f"{key!r} has {len(values)} floats; expected {width}")
    return np.array(values, np.float32)


def encode_floats(values: NDArray[np.float32]) -> bytes:
    """The float list for a vector."""
    return _floats_prefix(len(values)) + values.astype("<f4").tobytes()
