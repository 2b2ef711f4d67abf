"""The index of a whole split: its shards' indexes joined into one table, at 12 bytes per video."""

import json
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from batchwell.batch.containers import Batch
from batchwell.batch.offsets import Array, array_offsets
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.loading.keys import Keys, row_keys
from batchwell.datamodules.storage.cache import CacheEntry
from batchwell.datamodules.storage.files import Files, is_url
from batchwell.datamodules.storage.open_shards import OpenFiles, ShardWindow
from batchwell.datamodules.storage.servers import REQUESTS_IN_FLIGHT
from batchwell.datamodules.storage.shards import Shard
from batchwell.datamodules.storage.table import Table, TableWriter
from batchwell.datamodules.youtube8m.columns import BadRecord, Feature, Records
from batchwell.datamodules.youtube8m.records import ALL_FRAMES, Layout, RecordKind, Wanted, common_kind
from batchwell.datamodules.youtube8m.shard_index import INDEX_VERSION, ShardIndex, origins_of
from batchwell.datamodules.youtube8m.shards import lost_files_to_case

log = logging.getLogger(__name__)

SPLIT_VERSION = 4

_VIDEOS_TO_FIND_A_LABEL = 256
_VIDEOS_TO_FIND_THE_LONGEST = 4


class SplitIndex:
    """Reads any video of a split by its number. Videos count through the shards in order.

    Attributes:
        origins: Lists the files whose readers may read what is cached of the split.
        remote: Whether any record is read from a server.
    """

    def __init__(
        self, shards: list[Shard], storage: Files, cache_dir: Path, wanted: Wanted, *, skip_corrupt: bool
    ) -> None:
        self.shards = [ShardIndex(shard, storage, cache_dir, wanted, skip_corrupt=skip_corrupt) for shard in shards]
        self.storage, self.cache_dir = storage, cache_dir
        options = [INDEX_VERSION, list(wanted.items()), skip_corrupt, digest(json.dumps(shards).encode())]
        self.origins = origins_of(shards)
        self.entry = CacheEntry(
            cache_dir, "youtube8m-splits", version=SPLIT_VERSION, options=options, origins=self.origins
        )
        self._files = [shard.records_file for shard in self.shards]
        self._open_files = OpenFiles(self._files)
        self._window: ShardWindow | None = None
        self.remote = any(map(is_url, self._files))

    def build(self) -> None:
        """Indexes the shards that are new or changed, and joins the indexes."""
        cached = [shard for shard in self.shards if shard.is_cached]
        if to_convert := [shard.shard.size for shard in cached if shard.is_converted and not shard.entry.is_built()]:
            log.warning(
                "Converting %d pickled or compressed shard(s) to plain TFRecords, once. That takes about %s under %s.",
                len(to_convert),
                tqdm.format_sizeof(sum(to_convert), "B"),
                self.cache_dir,
            )
        # Those that are built take part too, since `build` closes an entry whose shard has been closed.
        # A shard's headers form a chain, so only many shards at once hide a server's latency. A pickle fills memory.
        with ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as pool:
            run = pool.map if self.remote and not to_convert else map
            for _ in tqdm(run(ShardIndex.build, cached), "Indexing", len(cached), unit="shard", delay=1):
                pass
        self.entry.build(self._join)

    @cached_property
    def table(self) -> Table:
        """Each record's `offset` and `size`. Its fingerprint is of those sizes and of each shard's first record."""
        return Table.open(self.entry.open())

    @cached_property
    def starts(self) -> Array:
        """The number of each shard's first video, and then of all."""
        return array_offsets(self.table.facts["counts"])

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def kind(self) -> RecordKind:
        """The level and release of all the shards, and whether any is synthetic."""
        return RecordKind(*self.table.facts["kind"])

    @cached_property
    def layout(self) -> Layout:
        return Layout.from_json(self.table.facts["layout"])

    @property
    def mean_record_bytes(self) -> int:
        return int(self.table.facts["mean_bytes"])

    @property
    def faults(self) -> list[str]:
        """The place and cause of everything that `skip_corrupt` left out."""
        return list(self.table.facts["faults"])

    @property
    def shard_digests(self) -> list[str]:
        """A digest of the first record of each shard that has any."""
        return list(filter(None, self.table.facts["digests"]))

    @cached_property
    def unlabelled_shard(self) -> str | None:
        """The first shard that starts with many videos without labels, or has no others."""
        for number in self.table.facts["start_unlabelled"]:
            videos = np.arange(self.starts[number], self.starts[number + 1])
            if not len(self.read(videos[:_VIDEOS_TO_FIND_A_LABEL], 1)["labels"].values):
                return self.shards[int(number)].shard.location
        return None

    @property
    def is_unlabelled(self) -> bool:
        """Whether that is the first shard, and no other starts with a label."""
        numbers = self.table.facts["start_unlabelled"]
        if len(numbers) != len(self.shard_digests):
            return False
        return self.unlabelled_shard == self.shards[int(numbers[0])].shard.location

    @cached_property
    def lost_files_to_case(self) -> bool:
        return lost_files_to_case([shard.shard.location for shard in self.shards])

    def has_video_over(self, num_frames: int) -> bool:
        """Whether one of the largest records has more frames than this."""
        least_bytes = num_frames * sum(feature.width for feature in self.layout.fields.values())
        could_have = self.layout.level == "frame" and self._sizes.max() > least_bytes
        return bool(could_have and self._most_frames > num_frames)

    def video_keys(self) -> Keys:
        """Each video's key, by its place in its shard. A shard is known by its first record, wherever it lies."""
        shards = zip(self.table.facts["digests"], self.table.facts["counts"], strict=True)
        return np.concatenate([row_keys(first, np.arange(count)) for first, count in shards])

    def shard_of(self, videos: Array | int) -> Any:
        """The number of each video's shard."""
        return self.starts.searchsorted(videos, "right") - 1

    def read_whole_shards(self, window_size: int) -> None:
        """From now on, reads each shard in one piece and keeps a window of them in memory."""
        last_videos = self.starts[1:] - 1
        sizes = (self._offsets[last_videos] + self._sizes[last_videos]).tolist()
        self._window = ShardWindow(self.storage, list(zip(self._files, sizes, strict=True)), window_size)

    def read(self, videos: Array, max_frames: int, lists: Sequence[Feature] = ()) -> Batch:
        """What `Layout.read` gives for these videos. Both checksums of each record are verified."""
        try:
            return self.layout.read(self.locate(videos), max_frames, lists)
        except BadRecord as fault:
            raise ValueError(
                f"{self.place(videos[fault.position])}: {fault}. Fetch the file again, or have skip_corrupt=True "
                "leave bad records out while indexing."
            ) from None

    def place(self, video: int) -> str:
        """Names a video's file and offset, for an error."""
        return self.shards[int(self.shard_of(video))].place(int(self._offsets[video]))

    def locate(self, videos: Array) -> Records:
        """These videos' records, not yet read."""
        places = np.column_stack([self.shard_of(videos), self._offsets.take(videos), self._sizes.take(videos)])
        if self._window:
            return Records(places[:, 2], partial(self._window.read, places))

        def fetch() -> Iterator[bytes | memoryview]:
            ranges = ((self._files[file], offset, size) for file, offset, size in places.tolist())
            return self.storage.read_many(ranges, remote=self.remote)

        is_direct = not self.remote and OpenFiles.is_supported()
        return Records(places[:, 2], fetch, partial(self._open_files.read_into, places) if is_direct else None)

    @property
    def _offsets(self) -> Array:
        return self.table.columns["offset"].values

    @property
    def _sizes(self) -> NDArray[np.int32]:
        return self.table.columns["size"].values

    @cached_property
    def _most_frames(self) -> int:
        largest = np.argsort(self._sizes)[-_VIDEOS_TO_FIND_THE_LONGEST:]
        return int(self.layout.frame_counts(self.read(largest, ALL_FRAMES)).max())

    def _join(self, folder: Path) -> None:
        offsets, sizes, shard_facts = [], [], {}
        for shard in tqdm(self.shards, "Indexing", unit="shard", delay=2):
            table = shard.open()
            # Copies, since each mapped array holds a file descriptor.
            offsets.append(table.columns["offset"].values.copy())
            sizes.append(table.columns["size"].values.copy())
            shard_facts[shard.shard.location] = table.facts
        all_sizes, facts = np.concatenate(sizes), _joined_facts(shard_facts)
        facts |= {"counts": [len(part) for part in sizes], "mean_bytes": all_sizes.mean()}
        writer = TableWriter(folder)
        writer.append({"offset": np.concatenate(offsets), "size": all_sizes})
        writer.finish(facts, fingerprint=digest(all_sizes, *map(str.encode, facts["digests"])))


def _joined_facts(shards: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The facts of a split, from those of each shard by its location."""
    faults = [fault for facts in shards.values() for fault in facts["faults"]]
    readable = {location: facts for location, facts in shards.items() if facts["kind"]}
    if not readable:
        raise ValueError(f"No video of the split can be read. The first fault: {faults[0]}.")
    return {
        "digests": [facts["digest"] for facts in shards.values()],
        "kind": common_kind({location: RecordKind(*facts["kind"]) for location, facts in readable.items()}),
        "layout": next(iter(readable.values()))["layout"],
        "start_unlabelled": [n for n, facts in enumerate(shards.values()) if facts.get("has_labels") is False],
        "faults": faults,
    }
