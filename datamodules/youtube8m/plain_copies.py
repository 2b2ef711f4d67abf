"""Turns a pickled or compressed shard into a plain TFRecord file, which can be read by random access."""

from collections.abc import Callable, Iterator
from pathlib import Path

from batchwell.datamodules.formats.text import open_file
from batchwell.datamodules.storage.files import Files
from batchwell.datamodules.storage.shards import Shard
from batchwell.datamodules.youtube8m.paddle_videos import read_paddle_videos
from batchwell.datamodules.youtube8m.records import serialize_video
from batchwell.datamodules.youtube8m.shards import is_pickle
from batchwell.datamodules.youtube8m.tfrecord import frame_record

# Real features hardly compress, so a file that unpacks to more than both of these is no shard.
MAX_UNPACKED_RATIO = 20
MAX_UNPACKED_BYTES_ANYWAY = 64 << 20

_BLOCK_BYTES = 1 << 14  # small, since the block that holds a cut is lost


def write_plain_copy(shard: Shard, storage: Files, target: Path, on_damage: Callable[[str], None]) -> None:
    """Calls `on_damage` with the place and the fault of whatever cannot be read. If it returns, that is left out."""
    with storage.local_copy(shard.location, shard.size, target.parent) as source:
        blocks = _unpacked(shard, source, on_damage)
        if is_pickle(shard):
            data = b"".join(blocks) if shard.compressed else source.read_bytes()
            blocks = (
                frame_record(serialize_video(video.id, video.labels, {"rgb": video.rgb, "audio": video.audio}))
                for video in read_paddle_videos(data, on_damage)
            )
        with target.open("wb") as file:
            file.writelines(blocks)


def _unpacked(shard: Shard, source: Path, on_damage: Callable[[str], None]) -> Iterator[bytes]:
    limit, size = max(MAX_UNPACKED_RATIO * shard.size, MAX_UNPACKED_BYTES_ANYWAY), 0
    try:
        with open_file(source) as file:
            while size <= limit and (block := file.read(_BLOCK_BYTES)):
                size += len(block)
                yield block
    except ValueError as error:
        on_damage(f"byte {size:,} of its plain copy: it cannot be unpacked ({error.__cause__})")
    if size > limit:
        raise ValueError(
            f"{shard.location} unpacks to over {limit:,} bytes, which is the limit for a file of its size. "
            "If it is a real shard, unpack it yourself."
        )
