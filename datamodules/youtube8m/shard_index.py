"""The index of one YouTube-8M shard. A pickle or a compressed shard first becomes a plain TFRecord file beside it."""

import json
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.datamodules.formats.text import open_file
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.storage.cache import CacheEntry
from batchwell.datamodules.storage.files import Files, is_url
from batchwell.datamodules.storage.shards import Shard
from batchwell.datamodules.youtube8m.columns import BadRecord, Records
from batchwell.datamodules.youtube8m.paddle_videos import read_paddle_videos
from batchwell.datamodules.youtube8m.records import Layout, Wanted, examine_record, serialize_video
from batchwell.datamodules.youtube8m.shards import is_pickle
from batchwell.datamodules.youtube8m.tfrecord import (
    HEADER_BYTES,
    MAX_PAYLOAD_BYTES,
    frame_record,
    locate_records,
    packing_of,
    verified_payload,
)

INDEX_VERSION = 2
RECORD_DTYPE = np.dtype([("offset", "<i8"), ("size", "<i4")])

# Real features hardly compress, so a file that unpacks to more than both of these is no shard.
MAX_UNPACKED_RATIO = 20
MAX_UNPACKED_BYTES_ANYWAY = 64 << 20

_WAYS_TO_UNPACK = {
    "GZIP": "Add .gz to its name, and it will be unpacked into the cache.",
    "ZLIB": "Unpack it first, as with Python's zlib.decompress.",
}
_CONVERTED = "records.tfrecord"
_VERIFIED_AT_ONCE = 128
_SMALL_SHARD_BYTES = 1 << 20  # indexing so little again costs less than a cache entry of its own


class ShardIndex:
    """Where each record of a shard lies, cached under the shard's location, size and version."""

    def __init__(self, shard: Shard, storage: Files, cache_dir: Path, wanted: Wanted, *, skip_corrupt: bool) -> None:
        self.shard, self.storage, self.cache_dir = shard, storage, cache_dir
        self.wanted, self.skip_corrupt = wanted, skip_corrupt
        self.converted = is_pickle(shard) or shard.compressed
        self.is_cached = self.converted or is_url(shard.location) or shard.size >= _SMALL_SHARD_BYTES

    @cached_property
    def entry(self) -> CacheEntry:
        options = [*self.shard, list(self.wanted.items()), self.skip_corrupt]
        return CacheEntry(self.cache_dir, "youtube8m-shards", version=INDEX_VERSION, options=options)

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
        """The records, and a summary: the `faults` left out, and the facts of the first record."""
        if not self.is_cached:
            return self._scan(None)
        folder = self.entry.open()
        return np.load(folder / "records.npy"), json.loads((folder / "summary.json").read_bytes())

    def _write(self, folder: Path) -> None:
        records, summary = self._scan(folder)
        np.save(folder / "records.npy", records)
        (folder / "summary.json").write_text(json.dumps(summary), encoding="utf-8")

    def _scan(self, folder: Path | None) -> tuple[NDArray[Any], dict[str, Any]]:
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
        if folder and self.converted:
            self._convert(folder / _CONVERTED, on_damage)
            file, size = str(folder / _CONVERTED), (folder / _CONVERTED).stat().st_size

        def on_bad_header(offset: int, fault: str) -> None:
            if offset == 0 and (packing := packing_of(self.storage.read(file, 0, HEADER_BYTES))):
                raise ValueError(f"{self.shard.location} is compressed with {packing}. {_WAYS_TO_UNPACK[packing]}")
            on_bad_record(offset, fault)

        records = list(locate_records(partial(self.storage.read, file), size, on_bad_header))
        summary: dict[str, Any] = {"kind": None, "digest": "", "faults": faults}
        for number, (offset, size) in enumerate(records):
            first = self.storage.read(file, offset, size)
            try:
                layout, kind = examine_record(verified_payload(first, size), self.wanted)
                has_labels = len(layout.read(Records.of([first]), 1)["labels"].values) > 0
            except ValueError as fault:
                on_bad_record(offset, str(fault))
                continue
            summary |= {"kind": kind, "layout": [*layout], "digest": digest(first), "has_labels": has_labels}
            # Reading every payload of 1.5 TB takes hours, so that is done only where bad ones are to be left out.
            kept = list(self._intact(file, records[number:], layout, on_bad_record)) if self.skip_corrupt else records
            return np.array(kept, RECORD_DTYPE), summary
        if not faults:
            on_damage("byte 0: the file holds no videos")
        return np.empty(0, RECORD_DTYPE), summary

    def _intact(
        self, file: str, records: list[tuple[int, int]], layout: Layout, on_bad_record: Callable[[int, str], None]
    ) -> Iterator[tuple[int, int]]:
        for start in range(0, len(records), _VERIFIED_AT_ONCE):
            group = records[start : start + _VERIFIED_AT_ONCE]
            stored = list(self.storage.read_many([(file, *record) for record in group], remote=is_url(file)))
            while group:
                try:
                    layout.read(Records(np.array(group)[:, 1], stored.copy), MAX_PAYLOAD_BYTES)  # as no limit on frames
                except BadRecord as fault:
                    on_bad_record(group.pop(fault.position)[0], str(fault))
                    del stored[fault.position]
                else:
                    break
            yield from group

    def _convert(self, target: Path, on_damage: Callable[[str], None]) -> None:
        with self.storage.local_copy(self.shard.location, self.shard.size, target.parent) as source:
            blocks = self._unpacked(source, on_damage)
            if is_pickle(self.shard):
                data = b"".join(blocks) if self.shard.compressed else source.read_bytes()
                blocks = (
                    frame_record(serialize_video(video.id, video.labels, {"rgb": video.rgb, "audio": video.audio}))
                    for video in read_paddle_videos(data, on_damage)
                )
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
