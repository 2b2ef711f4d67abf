"""The index of a whole YouTube-8M split: its shards' indexes joined into one mapped file, at 12 bytes per video."""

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
from batchwell.batch.offsets import array_offsets
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.loading.keys import Keys, row_keys
from batchwell.datamodules.storage.arrays import MappedArray
from batchwell.datamodules.storage.cache import CacheEntry
from batchwell.datamodules.storage.files import Files, is_url
from batchwell.datamodules.storage.open_shards import OpenFiles, ShardWindow
from batchwell.datamodules.storage.servers import REQUESTS_IN_FLIGHT
from batchwell.datamodules.storage.shards import Shard
from batchwell.datamodules.youtube8m.columns import BadRecord, Feature, Records
from batchwell.datamodules.youtube8m.records import Layout, RecordKind, Wanted
from batchwell.datamodules.youtube8m.shard_index import INDEX_VERSION, ShardIndex
from batchwell.datamodules.youtube8m.shards import lost_files_to_case
from batchwell.datamodules.youtube8m.tfrecord import MAX_PAYLOAD_BYTES

log = logging.getLogger(__name__)

SPLIT_VERSION = 3
ALL_FRAMES = MAX_PAYLOAD_BYTES  # no record has more

_VIDEOS_TO_FIND_A_LABEL = 256
_VIDEOS_TO_FIND_THE_LONGEST = 4


class SplitIndex:
    """Reads any video of a split by its number. Videos count through the shards in order."""

    def __init__(
        self, shards: list[Shard], storage: Files, cache_dir: Path, wanted: Wanted, *, skip_corrupt: bool
    ) -> None:
        self.shards = [ShardIndex(shard, storage, cache_dir, wanted, skip_corrupt=skip_corrupt) for shard in shards]
        self.storage = storage
        self.cache_dir = cache_dir
        options = [INDEX_VERSION, list(wanted.items()), skip_corrupt, digest(json.dumps(shards).encode())]
        self.entry = CacheEntry(cache_dir, "youtube8m-splits", version=SPLIT_VERSION, options=options)
        self._records = MappedArray(self.entry.folder / "records.npy")
        self._files = [shard.records_file for shard in self.shards]
        self._open_files = OpenFiles(self._files)
        self._window: ShardWindow | None = None
        self.remote = any(map(is_url, self._files))

    def build(self) -> None:
        """Indexes the shards that are new or changed, and joins the indexes."""
        pending = [shard for shard in self.shards if shard.is_cached and not shard.entry.is_built()]
        if to_convert := [shard.shard.size for shard in pending if shard.converted]:
            log.warning(
                "Converting %d pickled or compressed shard(s) to plain TFRecords, once. That takes about %s under %s.",
                len(to_convert),
                tqdm.format_sizeof(sum(to_convert), "B"),
                self.cache_dir,
            )
        # A shard's headers form a chain, so only many shards at once hide a server's latency. A pickle fills memory.
        threads = REQUESTS_IN_FLIGHT if self.remote and not to_convert else 1
        with ThreadPoolExecutor(threads) as pool:
            built = pool.map(ShardIndex.build, pending)
            for _ in tqdm(built, "Indexing", len(pending), unit="shard", delay=1):
                pass
        self.entry.build(self._join)

    @cached_property
    def _summary(self) -> dict[str, Any]:
        return dict(json.loads((self.entry.open() / "summary.json").read_bytes()))

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """The number of each shard's first video, and then of all."""
        return array_offsets(self._summary["counts"])

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def kind(self) -> RecordKind:
        """The level and release of all the shards, and whether any is synthetic."""
        return RecordKind(*self._summary["kind"])

    @cached_property
    def layout(self) -> Layout:
        return Layout.from_json(self._summary["layout"])

    @property
    def mean_record_bytes(self) -> int:
        return int(self._summary["mean_bytes"])

    @property
    def faults(self) -> list[str]:
        """The place and cause of everything that `skip_corrupt` left out."""
        return list(self._summary["faults"])

    @property
    def fingerprint(self) -> str:
        """A digest of each record's size and each shard's first record."""
        return str(self._summary["fingerprint"])

    @property
    def shard_digests(self) -> list[str]:
        """A digest of the first record of each shard that has any."""
        return list(filter(None, self._summary["digests"]))

    @cached_property
    def unlabelled_shard(self) -> str | None:
        """The first shard that starts with many videos without labels, or has no others."""
        for number in self._summary["start_unlabelled"]:
            videos = np.arange(*self.starts[number : number + 2])[:_VIDEOS_TO_FIND_A_LABEL]
            if not len(self.read(videos, 1)["labels"].values):
                return self.shards[int(number)].shard.location
        return None

    @property
    def is_unlabelled(self) -> bool:
        """Whether that is the first shard, and no other starts with a label."""
        starts_so = self._summary["start_unlabelled"]
        return (
            len(starts_so) == len(self.shard_digests)
            and self.unlabelled_shard == self.shards[starts_so[0]].shard.location
        )

    @cached_property
    def lost_files_to_case(self) -> bool:
        return lost_files_to_case([shard.shard.location for shard in self.shards])

    def has_video_over(self, num_frames: int) -> bool:
        """Whether one of the largest records has more frames than this."""
        least_bytes = num_frames * sum(feature.width for feature in self.layout.fields.values())
        could_have = self.layout.level == "frame" and self._records.array["size"].max() > least_bytes
        return bool(could_have and self._most_frames > num_frames)

    @cached_property
    def _most_frames(self) -> int:
        largest = np.argsort(self._records.array["size"])[-_VIDEOS_TO_FIND_THE_LONGEST:]
        return int(self.read(largest, ALL_FRAMES)[next(iter(self.layout.fields))].lengths.max())

    def example_keys(self) -> Keys:
        """Each video's key, by its place in its shard. A shard is known by its first record, wherever it lies."""
        shards = zip(self._summary["digests"], self._summary["counts"], strict=True)
        return np.concatenate([row_keys(first, np.arange(count)) for first, count in shards])

    def read_whole_shards(self, window_size: int) -> None:
        """From now on, reads each shard in one piece and keeps a window of them in memory."""
        last = self._records.array[self.starts[1:] - 1]
        sizes = (last["offset"] + last["size"]).tolist()
        self._window = ShardWindow(self.storage, list(zip(self._files, sizes, strict=True)), window_size)

    def read(self, videos: NDArray[np.int64], max_frames: int, lists: Sequence[Feature] = ()) -> Batch:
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
        shard = self.shards[int(self.starts.searchsorted(video, "right")) - 1]
        return shard.place(int(self._records.array[video]["offset"]))

    def locate(self, videos: NDArray[np.int64]) -> Records:
        """These videos' records, not yet read."""
        records = self._records.array.take(videos)
        places = np.column_stack([self.starts.searchsorted(videos, "right") - 1, records["offset"], records["size"]])
        if self._window:
            return Records(places[:, 2], partial(self._window.read, places))

        def fetch() -> Iterator[bytes | memoryview]:
            ranges = ((self._files[file], offset, size) for file, offset, size in places.tolist())
            return self.storage.read_many(ranges, remote=self.remote)

        is_direct = not self.remote and OpenFiles.is_supported()
        return Records(places[:, 2], fetch, partial(self._open_files.read_into, places) if is_direct else None)

    def _join(self, folder: Path) -> None:
        loaded = (shard.load() for shard in tqdm(self.shards, "Indexing", unit="shard", delay=2))
        records, summaries = zip(*loaded, strict=True)
        faults = [fault for summary in summaries for fault in summary["faults"]]
        kinds = {
            shard.shard.location: RecordKind(*summary["kind"])
            for shard, summary in zip(self.shards, summaries, strict=True)
            if summary["kind"]
        }
        if not kinds:
            raise ValueError(f"No video of the split can be read. The first fault: {faults[0]}.")
        joined = np.concatenate(records)
        np.save(folder / "records.npy", joined)
        summary = {
            "counts": [len(part) for part in records],
            "digests": [summary["digest"] for summary in summaries],
            "kind": common_kind(kinds),
            "layout": next(summary["layout"] for summary in summaries if summary["kind"]),
            "start_unlabelled": [number for number, each in enumerate(summaries) if each.get("has_labels") is False],
            "faults": faults,
            "mean_bytes": joined["size"].mean(),
            "fingerprint": digest(joined["size"], *(summary["digest"].encode() for summary in summaries)),
        }
        (folder / "summary.json").write_text(json.dumps(summary), encoding="utf-8")


def common_kind(kinds: dict[str, RecordKind]) -> RecordKind:
    """The kind that the named parts share. The 2019 segments may join 2018 data, whose classes they use."""
    first_name, first = next(iter(kinds.items()))
    for name, kind in kinds.items():
        if kind.level != first.level:
            raise ValueError(
                f"Mixed levels: {first_name} is {first.level}-level, but {name} is {kind.level}-level. "
                "Keep each level in a folder of its own, or narrow the globs."
            )
        if (kind.release == 2017) != (first.release == 2017):
            raise ValueError(
                f"Mixed releases: {first_name} is from {first.release}, but {name} is from {kind.release}, "
                "which numbers its classes differently. Use one release."
            )
    releases, synthetic = (kind.release for kind in kinds.values()), (kind.synthetic for kind in kinds.values())
    return RecordKind(first.level, max(releases), any(synthetic))
