"""Small shards for the tests."""

from collections import namedtuple

import numpy as np

from batchwell.datamodules import YouTube8MDataModule
from batchwell.datamodules.youtube8m import records
from batchwell.datamodules.youtube8m.tf_example import Record
from batchwell.datamodules.youtube8m.tfrecord import frame_record
from tests.support import helpers
from tests.support.helpers import ready

GOLDEN = helpers.GOLDEN / "youtube8m"
CLIP_TIMES = {"start_time_seconds": [30.0], "end_time_seconds": [40.0]}

Video = namedtuple("Video", "id labels rgb audio")


def payload(name, labels, features, lists=None):
    """A record's contents, which may hold what `write_shards` refuses or has no way to write."""
    return records.serialize_video(name, labels, features, lists)


def serialize_video(video):
    return payload(video.id, video.labels, {"rgb": video.rgb, "audio": video.audio})


def made_up_videos(count, *, prefix="v", level="frame", seed=0):
    rng = np.random.default_rng(seed)
    videos = []
    for number in range(count):
        if level == "frame":
            values = rng.integers(0, 256, (1 + number % 4, 1152), np.uint8)
        else:
            values = rng.uniform(-2, 2, 1152).astype(np.float32)
        videos.append(Video(f"{prefix}{number}", [number % 5, 7], values[..., :1024], values[..., 1024:]))
    return videos


def write_shard(path, videos):
    """Writes videos or ready payloads, and returns each record's offset."""
    stored = [frame_record(video if isinstance(video, bytes) else serialize_video(video)) for video in videos]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(stored))
    return np.cumsum([0, *map(len, stored)]).tolist()


def paddle_entry(video, **changes):
    fields = {"video": video.id.encode(), "feature": video.rgb, "audio": video.audio, "label": list(video.labels)}
    return fields | {"nframes": np.int32(len(video.rgb))} | changes


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x40
    path.write_bytes(data)


def mutated(data, rng, places):
    """The data cut, with bytes altered, or with a stretch removed."""
    data, start, how = bytearray(data), int(rng.choice(places)), rng.integers(3)
    if how == 0:
        del data[start:]
    elif how == 1:
        data[start : start + 3] = rng.bytes(3)
    else:
        del data[start : start + int(rng.integers(1, 50))]
    return bytes(data)


def opened(data_dir, stage="fit", **options):
    return ready(YouTube8MDataModule(data_dir, **{"val_files": None, **options}), stage)


def contents(dataset):
    """Every example in a form that `==` compares."""
    return [
        (
            example["id"],
            example["labels"].tolist(),
            example["rgb"].numpy().tobytes(),
            example["audio"].numpy().tobytes(),
        )
        for example in dataset
    ]


def expected_contents(videos):
    return [(video.id, list(video.labels), video.rgb.tobytes(), video.audio.tobytes()) for video in videos]


def served_ids(loader):
    return [name for batch in loader for name in batch["id"]]


def audioset_clip(name, labels, frames):
    record = Record.FromString(payload(name, labels, {"audio_embedding": frames}, CLIP_TIMES))
    record.context.feature["video_id"].CopyFrom(record.context.feature["id"])
    del record.context.feature["id"]
    return record.SerializeToString(deterministic=True)  # the validation share goes by the bytes


def write_audioset(folder, codes=("-0", "ab", "Q_"), clips_per_file=8):
    """Clips of classes 0 to 3, each with a pattern of its own, in AudioSet's layout."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(60, 200, (4, 128))
    for split in ("bal_train", "eval"):
        for code in codes:
            frames = [patterns[n % 4] + rng.integers(-50, 50, (10 - n % 3, 128)) for n in range(clips_per_file)]
            clips = [
                audioset_clip(f"{code}{split}{n}", [n % 4], each.astype(np.uint8)) for n, each in enumerate(frames)
            ]
            write_shard(folder / split / f"{code}.tfrecord", clips)
    names = 'index,mid,display_name\n0,/m/0,"Speech"\n1,/m/1,"Bell, small"\n2,/m/2,"=Music"\n3,/m/3,"Dog"\n'
    (folder / "class_labels_indices.csv").write_text(names)
    return folder
