"""Parses a whole batch of video-level records at once, by walking protobuf's wire format with NumPy.

At 4.7 kB a record, protobuf's Python objects cost several times more than reading does. This takes records as the
usual writers encode them, with their keys in any order. It declines all others, which `parse_video` then judges.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwell.datamodules.youtube8m.records import AUDIO_WIDTH, RGB_WIDTH
from batchwell.offsets import array_offsets, ranges_end_to_end

Positions = NDArray[np.int64]

# The tags of length-delimited fields 1 to 3. In a Feature, those are the three kinds of list.
_FIELD_1, _FIELD_2, _FIELD_3 = _BYTES, _FLOATS, _INTEGERS = 0x0A, 0x12, 0x1A
_MOST_FEATURES = 8

# Where a field's body starts and ends, from its tag, for each value of the two bytes that begin its length.
_high, _low = np.divmod(np.arange(1 << 16), 1 << 8)
_BODY_STARTS = np.where(_low < 0x80, 2, 3)
_BODY_ENDS = _BODY_STARTS + np.select([_low < 0x80, _high < 0x80], [_low, _high << 7 | _low & 0x7F], 1 << 48)


class MeanVideos(NamedTuple):
    """The columns of a batch. Video `i` has the labels `classes[class_offsets[i]:class_offsets[i + 1]]`."""

    ids: list[str]
    classes: Positions
    class_offsets: Positions
    rgb: NDArray[np.float32]
    audio: NDArray[np.float32]


class _Unusual(Exception):
    """Some record is not in the usual encoding."""


def parse_means(data: bytes | memoryview, starts: Positions, ends: Positions) -> MeanVideos | None:
    """The videos whose payloads lie between `starts` and `ends`, or None if any of them is unusual."""
    try:
        features = _Features(data, starts, ends)
        ids = features.texts(b"id" if features.named(b"id").any() else b"video_id")
        rgb, audio = features.floats(b"mean_rgb", RGB_WIDTH), features.floats(b"mean_audio", AUDIO_WIDTH)
        return MeanVideos(ids, *features.small_integers(b"labels"), rgb, audio)
    except (_Unusual, IndexError, UnicodeDecodeError):
        return None


class _Features:
    """Each record's features, as arrays `[feature, record]` of their keys, kinds and places."""

    def __init__(self, data: bytes | memoryview, starts: Positions, ends: Positions) -> None:
        self.bytes = np.frombuffer(data, np.uint8)
        self.pairs = self._windows("<u2")
        tags, context_starts, context_ends = self._field(starts)
        # Google's shards are SequenceExamples whose second field, the feature lists, is there but empty.
        rest = ends - context_ends
        _require((tags == _FIELD_1) & ((rest == 0) | ((rest == 2) & (self.pairs[context_ends] == _FIELD_2))))
        entry_starts, entry_ends = self._entries(context_starts, context_ends)

        tags, key_starts, key_ends = self._field(entry_starts)
        _require((tags == _FIELD_1) & (key_ends < entry_ends))
        self.key_starts, self.key_lengths = key_starts, key_ends - key_starts

        tags, feature_starts, feature_ends = self._field(key_ends)
        _require((tags == _FIELD_2) & (feature_ends == entry_ends))
        self.kinds, list_starts, self.ends = self._field(feature_starts)
        tags, value_starts, value_ends = self._field(list_starts)
        self.empty = list_starts == self.ends
        _require((self.ends == entry_ends) & (self.empty | ((tags == _FIELD_1) & (value_ends == self.ends))))
        self.starts = np.where(self.empty, self.ends, value_starts)

    def named(self, key: bytes) -> NDArray[np.bool_]:
        named: NDArray[np.bool_] = self.key_lengths == len(key)
        named[named.copy()] = self._windows(f"S{len(key)}")[self.key_starts[named]] == key
        return named

    def values(self, kind: int, key: bytes) -> tuple[Positions, Positions]:
        """Where each record holds the values of the one feature that has this key."""
        named = self.named(key)
        _require(named.sum(0) == 1)
        chosen = named.argmax(0), np.arange(named.shape[1])
        _require((self.kinds[chosen] == kind) & ((kind == _INTEGERS) | ~self.empty[chosen]))
        return self.starts[chosen], self.ends[chosen]

    def texts(self, key: bytes) -> list[str]:
        encoded, borders = self._joined(_BYTES, key)
        joined = encoded.tobytes()
        return [joined[start:end].decode() for start, end in pairwise(borders.tolist())]

    def floats(self, key: bytes, width: int) -> NDArray[np.float32]:
        starts, ends = self.values(_FLOATS, key)
        _require(ends - starts == 4 * width)
        return self._windows(f"V{4 * width}")[starts].view("<f4").reshape(-1, width)

    def small_integers(self, key: bytes) -> tuple[Positions, Positions]:
        """All records' values end to end, and each record's offset among them. They must be below 2**14."""
        joined, borders = self._joined(_INTEGERS, key)
        encoded = joined.astype(np.int64)
        previous, is_last = np.concatenate([[0], encoded]), encoded < 0x80
        _require(is_last | (previous[:-1] < 0x80))
        _require(previous[borders] < 0x80)
        values = np.where(previous[:-1] < 0x80, encoded, (encoded << 7) | (previous[:-1] & 0x7F))
        return values[is_last], array_offsets(is_last)[borders]

    def _joined(self, kind: int, key: bytes) -> tuple[NDArray[np.uint8], Positions]:
        """All records' encoded values end to end, and each record's offset among them."""
        positions, borders = ranges_end_to_end(*self.values(kind, key))
        return self.bytes[positions], borders

    def _windows(self, dtype: str) -> np.ndarray:
        """A value of this type at every byte."""
        return np.ndarray(max(len(self.bytes) - np.dtype(dtype).itemsize + 1, 0), dtype, self.bytes, strides=(1,))

    def _field(self, positions: Positions) -> tuple[NDArray[np.uint8], Positions, Positions]:
        """The tag, start and end of the fields at these places. One of 16 kB or more ends past the data."""
        pairs = self.pairs[1:][positions]
        return self.bytes[positions], positions + _BODY_STARTS.take(pairs), positions + _BODY_ENDS.take(pairs)

    def _entries(self, positions: Positions, ends: Positions) -> tuple[Positions, Positions]:
        fields: list[tuple[NDArray[np.uint8], Positions, Positions]] = []
        while len(fields) < _MOST_FEATURES and (positions < ends).all():
            fields.append(self._field(positions))
            positions = fields[-1][2]
        _require((positions == ends) & bool(fields))
        tags, entry_starts, entry_ends = np.array(fields).swapaxes(0, 1)
        _require(tags == _FIELD_1)
        return entry_starts, entry_ends


def _require(conditions: NDArray[np.bool_]) -> None:
    if np.count_nonzero(conditions) < conditions.size:  # all() has more overhead
        raise _Unusual
