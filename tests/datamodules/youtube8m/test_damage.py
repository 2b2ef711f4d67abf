"""Damaged and foreign shards give the right videos or a clear error."""

import gzip
import re
from itertools import pairwise

import numpy as np
import pytest

from batchwell.datamodules.youtube8m.tf_example import FeatureList, Record
from batchwell.datamodules.youtube8m.tfrecord import frame_record
from tests.support.shards import (
    GOLDEN,
    contents,
    expected_contents,
    flip,
    made_up_videos,
    mutated,
    opened,
    serialize_video,
    write_shard,
)

VIDEOS = made_up_videos(6)


@pytest.fixture
def shard(tmp_path):
    return tmp_path / "data" / "train0.tfrecord"


def changed(video, change):
    record = Record.FromString(serialize_video(video))
    change(record.context.feature, record.feature_lists.feature_list)
    return record.SerializeToString()


@pytest.mark.parametrize("place", [40, -2], ids=["payload", "checksum"])
def test_a_flipped_byte_is_found_on_reading(shard, place):
    offsets = write_shard(shard, VIDEOS)
    flip(shard, offsets[3 if place > 0 else 4] + place)
    datamodule = opened(shard.parent)
    with pytest.raises(ValueError, match=rf"train0.tfrecord, byte {offsets[3]:,}: the record's checksum"):
        list(datamodule.train_dataloader())


@pytest.mark.parametrize("kept", [5, 500])
def test_a_truncated_shard_is_found_before_training(shard, kept):
    offsets = write_shard(shard, VIDEOS)
    shard.write_bytes(shard.read_bytes()[: offsets[4] + kept])
    with pytest.raises(ValueError, match=rf"train0.tfrecord, byte {offsets[4]:,}: the file is truncated"):
        opened(shard.parent)


def test_skip_corrupt_keeps_the_sound_records_and_reports_the_rest(shard):
    no_frames = VIDEOS[4]._replace(rgb=VIDEOS[4].rgb[:0], audio=VIDEOS[4].audio[:0])
    offsets = write_shard(shard, [*VIDEOS[:4], no_frames, VIDEOS[5]])
    flip(shard, offsets[0] + 100)
    flip(shard, offsets[2] + 1)
    with pytest.warns(UserWarning, match="Left 3 damaged") as caught:
        datamodule = opened(shard.parent, skip_corrupt=True)
    assert all(f"train0.tfrecord, byte {offsets[number]:,}: " in str(caught[0].message) for number in (0, 2, 4))
    assert contents(datamodule.train_dataset) == expected_contents(VIDEOS[1::2])
    assert "3 damaged part(s) of the train split were left out." in datamodule.spec["protocol"]["departures"]


@pytest.mark.parametrize("place", [1, 100, None], ids=["header", "payload", "cut"])
def test_damage_after_indexing_always_raises(shard, place):
    offsets = write_shard(shard, VIDEOS)
    dataset = opened(shard.parent, skip_corrupt=True).train_dataset
    flip(shard, offsets[5] + place) if place else shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"byte {offsets[5]:,}"):
        dataset[5]


@pytest.mark.parametrize("data", [b"", b"<html>Not found</html>", bytes(5000)], ids=["empty", "html", "zeros"])
def test_a_file_that_is_no_shard(shard, data):
    shard.parent.mkdir()
    shard.write_bytes(data)
    with pytest.raises(ValueError, match=r"train0.tfrecord, byte 0: .*(no videos|no TFRecord)"):
        opened(shard.parent)
    with pytest.raises(ValueError, match="No video of the split can be read"):
        opened(shard.parent, skip_corrupt=True)


def test_a_record_over_the_limit_is_refused_from_its_header(shard):
    shard.parent.mkdir()
    length = (2**60).to_bytes(8, "little")
    shard.write_bytes(length + frame_record(length)[-4:])  # a record ends with its payload's checksum
    with pytest.raises(ValueError, match="over the limit of 16,777,216"):
        opened(shard.parent)


def test_a_cut_gzip_file(shard):
    write_shard(shard, made_up_videos(40))
    packed = gzip.compress(shard.read_bytes())
    shard.rename(f"{shard}.gz").write_bytes(packed[: len(packed) // 2])
    with pytest.raises(ValueError, match=r"train0.tfrecord.gz, byte .* cannot be unpacked"):
        opened(shard.parent)
    with pytest.warns(UserWarning, match="cannot be unpacked"):
        kept = contents(opened(shard.parent, skip_corrupt=True).train_dataset)
    assert len(kept) > 10
    assert kept == expected_contents(made_up_videos(len(kept)))


def test_a_gzip_bomb_is_refused_and_leaves_nothing(tmp_path):
    (tmp_path / "train.tfrecord.gz").write_bytes(gzip.compress(bytes(1 << 20)) * 200)
    with pytest.raises(ValueError, match="unpacks to over 67,108,864 bytes"):
        opened(tmp_path, cache_dir=tmp_path / "c")
    assert not list((tmp_path / "c").rglob("*.tfrecord"))


def audioset(context, lists):
    lists["audio_embedding"] = lists.pop("audio")
    del lists["rgb"]


def mediapipe(context, lists):
    lists["RGB/feature/floats"] = lists.pop("rgb")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (VIDEOS[1]._replace(labels=[3862]), "label 3862 is outside 0 to 3861. Set num_classes"),
        (VIDEOS[1]._replace(labels=[-1]), "label -1 is outside"),
        (VIDEOS[1]._replace(audio=VIDEOS[2].audio), "2 rgb frames but 3 audio frames"),
        (VIDEOS[1]._replace(rgb=VIDEOS[1].rgb[:0], audio=VIDEOS[1].audio[:0]), "no frames"),
        (VIDEOS[1]._replace(rgb=VIDEOS[1].rgb[:, :512]), "frame 0 of 'rgb' has values of [512] bytes"),
        (made_up_videos(1, level="video")[0], "mixed levels"),
        (changed(VIDEOS[1], audioset), "has the keys ['audio_embedding', 'id', 'labels']"),
        (changed(VIDEOS[1], mediapipe), "MediaPipe"),
        (changed(VIDEOS[1], lambda context, lists: context.pop("id")), "has the keys ['audio', 'labels', 'rgb']"),
        (b"\xff\xff\xff", "no Example or SequenceExample"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_record_is_named_with_its_place(shard, record, message):
    offsets = write_shard(shard, [VIDEOS[0], record, VIDEOS[2]])
    with pytest.raises(ValueError, match=rf"train0.tfrecord, byte {offsets[1]:,}: .*{re.escape(message)}"):
        list(opened(shard.parent).train_dataloader())


def test_a_wrong_video_level_record_is_named_with_its_place(shard):
    videos = made_up_videos(40, level="video")
    offsets = write_shard(shard, [*videos[:30], videos[30]._replace(rgb=videos[30].rgb[:9]), *videos[31:]])
    with pytest.raises(ValueError, match=f"byte {offsets[30]:,}: 'mean_rgb' has 9 floats; expected 1024"):
        list(opened(shard.parent).train_dataloader())


@pytest.mark.parametrize(
    ("other", "message"), [("video.tfrecord", "Mixed levels"), ("frame_2017_keys.tfrecord", "Mixed releases")]
)
def test_shards_of_two_kinds_are_refused_within_and_across_splits(other, message):
    with pytest.raises(ValueError, match=f"{message}: .*frame.tfrecord.*{other}"):
        opened(GOLDEN, train_files=["frame.tfrecord", other])
    with pytest.raises(ValueError, match=f"{message}: the train split"):
        opened(GOLDEN, train_files="frame.tfrecord", val_files=other)


def test_segments_need_frames():
    with pytest.raises(ValueError, match="num_segments needs frames"):
        opened(GOLDEN, train_files="video.tfrecord", num_segments=5)


def test_unusual_but_valid_encodings_read_the_same(shard):
    def unknown_field_in_a_frame(context, lists):
        frames = FeatureList.FromString(lists["rgb"])
        frames.feature[1].MergeFromString(b"\x78\x01")
        lists["rgb"] = frames.SerializeToString()

    def unpacked_floats(context, lists):
        context["mean_audio"].float_list = b"".join(b"\x0d" + value.tobytes() for value in means.audio)

    means = made_up_videos(1, level="video")[0]
    for video, payload in [
        (VIDEOS[3], changed(VIDEOS[3], unknown_field_in_a_frame)),
        (VIDEOS[2], b"\x78\x01" + serialize_video(VIDEOS[2])),
        (means, changed(means, unpacked_floats)),
    ]:
        write_shard(shard, [video, payload, video])
        (batch,) = opened(shard.parent, dequantize=False).train_dataloader()
        for name in ("rgb", "audio"):
            np.testing.assert_array_equal(batch[name], np.stack([getattr(video, name)] * 3))


@pytest.mark.filterwarnings("ignore:Left .* damaged")
@pytest.mark.parametrize("level", ["frame", "video"])
@pytest.mark.parametrize("skip_corrupt", [False, True])
def test_cut_and_altered_shards_never_give_a_wrong_video(tmp_path, level, skip_corrupt):
    videos, rng = made_up_videos(5, level=level), np.random.default_rng(0)
    offsets = write_shard(tmp_path / "sound", videos)
    data, sound = (tmp_path / "sound").read_bytes(), expected_contents(videos)
    places = [offset + step for offset in offsets[1:-1] for step in range(-6, 50)]
    for trial in range(60):
        damaged = mutated(data, rng, places)
        (tmp_path / f"{trial}.tfrecord").write_bytes(damaged)
        whole = [data[start:stop] in damaged for start, stop in pairwise(offsets)]
        outcome = None
        try:
            found = contents(opened(tmp_path, train_files=f"{trial}.tfrecord", skip_corrupt=skip_corrupt).train_dataset)
        except ValueError as error:
            outcome = str(error)
        if outcome is not None:
            assert f"{trial}.tfrecord, byte " in outcome
            assert not skip_corrupt or not whole[0]
        elif skip_corrupt:
            assert set(map(str, found)) <= set(map(str, sound))
            assert len(found) >= sum(whole) - 1  # a shortened record takes its neighbour's header with it
        else:
            assert len(damaged) in offsets  # a cut between records cannot be seen
            assert found == sound[: len(found)]
