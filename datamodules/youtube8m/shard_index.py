"""The index of one YouTube-8M shard. A pickle or a compressed shard first becomes a plain TFRecord file beside it."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.datamodules.formats.text import open_file
from batchwell.datamodules.storage.cache import CacheEntry, digest
from batchwell.datamodules.youtube8m.paddle_videos import read_paddle_videos
from batchwell.datamodules.youtube8m.ranges import Storage, is_url
from batchwell.datamodules.youtube8m.records import parse_video, record_kind, serialize_video
from batchwell.datamodules.youtube8m.shards import Shard
from batchwell.datamodules.youtube8m.tfrecord import frame_record, locate_records, verified_payload

INDEX_VERSION = 1
RECORD_DTYPE = np.dtype([("offset", "<i8"), ("size", "<i4")])

# Real features hardly compress, so a file that unpacks to more than both of these is no shard.
MAX_UNPACKED_RATIO = 20
MAX_UNPACKED_BYTES_ANYWAY = 64 << 20

_CONVERTED = "records.tfrecord"
_VERIFIED_AT_ONCE = 128


class ShardIndex:
    """Where each record of a shard lies, cached under the shard's location, size and version."""

    def __init__(self, shard: Shard, storage: Storage, cache_dir: Path, *, skip_corrupt: bool) -> None:
        self.shard = shard
        self.storage = storage
        self.skip_corrupt = skip_corrupt
        self.entry = CacheEntry(cache_dir, "youtube8m-shards", version=INDEX_VERSION, options=[*shard, skip_corrupt])
        self.converted = shard.is_pickle or shard.compressed

    @property
    def records_file(self) -> str:
        """The plain TFRecord file that the offsets point into."""
        return str(self.entry.folder / _CONVERTED) if self.converted else self.shard.location

    def place(self, offset: int) -> str:
        """Names a record, for an error."""
        copy = f" of its plain copy in {self.entry.folder}" if self.converted else ""
        return f"{self.shard.location}, byte {offset:,}{copy}"

    def build(self) -> None:
        self.entry.build(self._write)

    def load(self) -> tuple[NDArray[Any], dict[str, Any]]:
        """The records, and a summary: the first record's `kind` and `digest`, and the `faults` left out."""
        folder = self.entry.open()
        return np.load(folder / "records.npy"), json.loads((folder / "summary.json").read_bytes())

    def _write(self, folder: Path) -> None:
        faults: list[str] = []

        def on_damage(fault: str) -> None:
            if not self.skip_corrupt:
                raise ValueError(
                    f"{self.shard.location}, {fault}. If the file is damaged, fetch it again, "
                    "or set skip_corrupt=True to leave its bad records out."
                ) from None
            faults.append(f"{self.shard.location}, {fault}")

        def on_bad_record(offset: int, fault: str) -> None:
            on_damage(f"byte {offset:,}{' of its plain copy' if self.converted else ''}: {fault}")

        file, size = self.shard.location, self.shard.size
        if self.converted:
            self._convert(folder / _CONVERTED, on_damage)
            file, size = str(folder / _CONVERTED), (folder / _CONVERTED).stat().st_size
        records = list(locate_records(partial(self.storage.read, file), size, on_bad_record))
        # Reading every payload of 1.5 TB takes hours, so that is done only where bad ones are to be left out.
        checked = len(records) if self.skip_corrupt else 1
        records[:checked] = self._intact_records(file, records[:checked], on_bad_record)

        summary: dict[str, Any] = {"kind": None, "digest": "", "faults": faults}
        if records:
            first = self.storage.read(file, *records[0])
            summary |= {"kind": record_kind(verified_payload(first, len(first))), "digest": digest(first)}
        elif not faults:
            on_damage("byte 0: the file holds no videos")
        np.save(folder / "records.npy", np.array(records, RECORD_DTYPE))
        (folder / "summary.json").write_text(json.dumps(summary), encoding="utf-8")

    def _intact_records(
        self, file: str, records: list[tuple[int, int]], on_bad_record: Callable[[int, str], None]
    ) -> Iterator[tuple[int, int]]:
        for start in range(0, len(records), _VERIFIED_AT_ONCE):
            group = records[start : start + _VERIFIED_AT_ONCE]
            stored = self.storage.read_many([(file, *record) for record in group], remote=is_url(file))
            for (offset, size), data in zip(group, stored, strict=True):
                try:
                    parse_video(verified_payload(data, size))
                except ValueError as fault:
                    on_bad_record(offset, str(fault))
                else:
                    yield offset, size

    def _convert(self, target: Path, on_damage: Callable[[str], None]) -> None:
        with self.storage.local_copy(self.shard.location, self.shard.size, target.parent) as source:
            blocks = self._unpacked(source, on_damage)
            if self.shard.is_pickle:
                data = b"".join(blocks) if self.shard.compressed else source.read_bytes()
                blocks = (frame_record(serialize_video(video)) for video in read_paddle_videos(data, on_damage))
            with target.open("wb") as file:
                file.writelines(blocks)

    def _unpacked(self, source: Path, on_damage: Callable[[str], None]) -> Iterator[bytes]:
        limit, size = max(MAX_UNPACKED_RATIO * self.shard.size, MAX_UNPACKED_BYTES_ANYWAY), 0
        try:
            with open_file(source) as file:
                # Small blocks, since the one that holds a cut is lost.
                while size <= limit and (block := file.read(1 << 14)):
                    size += len(block)
                    yield block
        except ValueError as error:
            on_damage(f"byte {size:,} of its plain copy: it cannot be unpacked ({error.__cause__})")
        if size > limit:
            raise ValueError(
                f"{self.shard.location} unpacks to over {limit:,} bytes, which is the limit for a file of its size. "
                "If it is a real shard, unpack it yourself."
            )
