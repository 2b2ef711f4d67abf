"""The whole-batch parser gives what protobuf gives, or declines."""

from itertools import permutations

import numpy as np
import pytest

from batchwell.datamodules.youtube8m.mean_records import parse_means
from batchwell.datamodules.youtube8m.records import parse_video, serialize_video
from batchwell.datamodules.youtube8m.tf_example import Record
from batchwell.datamodules.youtube8m.tfrecord import FOOTER_BYTES, HEADER_BYTES, locate_records
from tests.youtube8m.shards import GOLDEN, expected_contents, made_up_videos, mutated


def at_once(payloads):
    ends = np.cumsum([len(payload) + FOOTER_BYTES for payload in payloads]) - FOOTER_BYTES
    means = parse_means(bytes(FOOTER_BYTES).join([*payloads, b""]), ends - [len(payload) for payload in payloads], ends)
    if means is None:
        return None
    labels = np.split(means.classes, means.class_offsets[1:-1])
    return [
        (name, classes.tolist(), rgb.tobytes(), audio.tobytes())
        for name, classes, rgb, audio in zip(means.ids, labels, means.rgb, means.audio, strict=True)
    ]


def one_by_one(payloads):
    return expected_contents(map(parse_video, payloads))


def stored_payloads(path):
    data = path.read_bytes()
    records = locate_records(lambda offset, size: data[offset : offset + size], len(data), pytest.fail)
    return [data[offset + HEADER_BYTES : offset + size - FOOTER_BYTES] for offset, size in records]


def reordered(video, keys):
    features = Record.FromString(serialize_video(video)).context
    features.feature["video_id"].CopyFrom(features.feature["id"])
    body = b"".join(type(features)(feature={key: features.feature[key]}).SerializeToString() for key in keys)
    return bytes([0x0A, len(body) & 0x7F | 0x80, len(body) >> 7]) + body


@pytest.mark.parametrize("id_key", ["id", "video_id"])
def test_keys_in_any_order_and_labels_of_any_length(id_key):
    label_lists = [[], [0], [127, 128], [4715, 5, 16383], list(range(300))]
    videos = [
        video._replace(id="é" * number, labels=label_lists[number % 5])
        for number, video in enumerate(made_up_videos(24, level="video"))
    ]
    orders = permutations([id_key, "labels", "mean_rgb", "mean_audio"])
    payloads = [reordered(*pair) for pair in zip(videos, orders, strict=True)]
    payloads[3] += b"\x12\x00"  # empty feature lists, as in Google's shards
    assert at_once(payloads) == expected_contents(videos)


def test_tensorflows_records_take_the_fast_way():
    payloads = stored_payloads(GOLDEN / "video.tfrecord")
    assert at_once(payloads) == one_by_one(payloads)


@pytest.mark.real_data
def test_real_records_take_the_fast_way(real_data):
    payloads = stored_payloads(real_data / "youtube8m" / "video-level" / "validate0000.tfrecord")
    assert at_once(payloads) == one_by_one(payloads)


@pytest.mark.parametrize("label", [-1, 16384])
def test_large_labels_are_declined(label):
    assert at_once([serialize_video(made_up_videos(1, level="video")[0]._replace(labels=[label]))]) is None


def test_altered_records_are_declined_or_read_as_protobuf_reads_them():
    rng, video = np.random.default_rng(0), made_up_videos(1, level="video")[0]._replace(labels=[3, 900])
    sound, accepted = reordered(video, ["mean_audio", "labels", "mean_rgb", "id"]), 0
    places = [*range(30), *range(535, 590), *range(len(sound) - 20, len(sound))]
    one_bit = [sound[:at] + bytes([sound[at] ^ 1 << bit]) + sound[at + 1 :] for at in places for bit in range(8)]
    for payload in [*one_bit, *(mutated(sound, rng, places) for _ in range(300))]:
        for payloads in ([sound, payload], [payload]):
            if (found := at_once(payloads)) is not None:
                assert found == one_by_one(payloads)
                accepted += 1
    assert 0 < accepted < len(one_bit)
