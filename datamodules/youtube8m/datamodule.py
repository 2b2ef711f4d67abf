"""YouTube-8M (Abu-El-Haija et al., 2016; Google, CC BY 4.0), from the original shards."""

import os
import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from batchwell.arguments import whole_number
from batchwell.batch import Batch
from batchwell.datamodules.base import BaseDataModule
from batchwell.datamodules.loading.pipeline import Steps
from batchwell.datamodules.loading.plan import Batching
from batchwell.datamodules.options import LoaderOptions, Split
from batchwell.datamodules.storage.folders import data_folder
from batchwell.datamodules.youtube8m.batching import WindowShuffle
from batchwell.datamodules.youtube8m.dataset import VideoDataset
from batchwell.datamodules.youtube8m.picture import draw_videos
from batchwell.datamodules.youtube8m.ranges import Storage, is_url
from batchwell.datamodules.youtube8m.records import PUBLISHED_FEATURES, RecordKind
from batchwell.datamodules.youtube8m.shards import find_shards, locate
from batchwell.datamodules.youtube8m.split_index import SplitIndex, common_kind
from batchwell.datamodules.youtube8m.vocabulary import read_vocabulary
from batchwell.plain import without_numpy
from batchwell.transforms.compose import Transform
from batchwell.transforms.dequantize import Dequantize
from batchwell.transforms.multi_hot import MultiHot
from batchwell.transforms.pad import Pad
from batchwell.transforms.segments import SampleSegments

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Files = str | list[str] | None

_PUBLISHED_CLASSES = {2017: 4716, 2018: 3862}
_PUBLISHED_VIDEOS: dict[int, dict[Split, int]] = {
    2017: {"train": 4_906_660, "val": 1_401_828, "test": 1_401_828},
    2018: {"train": 3_888_919, "val": 1_112_356, "test": 1_112_356},
}
_PUBLISHED_FRAME_LIMIT = 300


class YouTube8MDataModule(BaseDataModule):
    """YouTube-8M at frame or video level, from TFRecords or Paddle's pickles, local or behind an fsspec URL.

    The level and the release are told from the contents. Training is shuffled over the whole split. The official test
    videos have no labels, so scores are taken on the validate shards, as in the papers.

    A batch holds `rgb` float32 `[B, T, 1024]` and `audio` `[B, T, 128]`, from -1.99 to 2.01 and padded with 0, each
    with `_lengths` `[B]` and `_mask` `[B, T]`; `labels`, float32 multi-hot `[B, num_classes]`, except in predict; `id`,
    a list of strings; and `index`. Video-level data has no T, lengths or masks. `transforms` see the frames as ragged
    bytes and the labels as ragged class numbers; `device_transforms` see the finished batch.

    Args:
        data_dir: The folder or URL of the shards; by default `BATCHWELL_DATA`, else the user's data folder.
        train_files: A glob, a file, a folder or a file list (`.list`, `.lst`, `.txt`), or a list of such, relative to
            `data_dir`.
        val_files: The same for validation; None trains without.
        test_files: The same for testing; by default `val_files`.
        predict_files: The same for predicting.
        num_classes: 3,862 since 2018, and 4,716 for the 2017 release.
        dequantize: Whether frames become floats. If not, they stay uint8, as NeXtVLAD takes them.
        num_segments: Draw one frame from each of this many equal parts of a video, as AttentionCluster does. The draw
            is fresh each training epoch, and fixed in evaluation.
        pad: Whether frames are padded. If not, they are `Ragged`.
        frame_limit: Longer videos are cut to this many frames.
        vocabulary: The CSV file of class names; by default `vocabulary.csv` or `.csv.gz` in `data_dir`, if it is there.
        skip_corrupt: Verify every record while indexing, and leave out and report the bad ones.
        storage_options: Keyword arguments for the fsspec file system of URLs, such as `endpoint_url`.
        shuffle_window: Shuffle training within windows of this many shards, which are read whole, and not over the
            whole split. This is for small records on storage that is slow to seek.
    """

    default_batch_size = 128
    unsaved_options = ("storage_options",)
    scored_fields = ("labels",)
    compares_test_in_fit = True

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        train_files: Files = "train*",
        val_files: Files = "validate*",
        test_files: Files = None,
        predict_files: Files = "test*",
        num_classes: int = 3862,
        dequantize: bool = True,
        num_segments: int | None = None,
        pad: bool = True,
        frame_limit: int = _PUBLISHED_FRAME_LIMIT,
        vocabulary: str | Path | None = None,
        skip_corrupt: bool = False,
        storage_options: dict[str, Any] | None = None,
        shuffle_window: int | None = None,
        **loader: Unpack[LoaderOptions],
    ) -> None:
        super().__init__(**loader)
        named = str(data_dir or os.environ.get("BATCHWELL_DATA", ""))
        self.data_dir = named if is_url(named) else str(data_folder(data_dir))
        self.files: dict[Split, list[str]] = {
            "train": _entries(train_files),
            "val": _entries(val_files),
            "test": _entries(val_files if test_files is None else test_files),
            "predict": _entries(predict_files),
        }
        self.num_classes = whole_number("num_classes", num_classes)
        self.dequantize = dequantize
        self.num_segments = None if num_segments is None else whole_number("num_segments", num_segments)
        self.pad = pad
        self.frame_limit = whole_number("frame_limit", frame_limit)
        self.vocabulary = vocabulary
        self.skip_corrupt = skip_corrupt
        self.storage = Storage(storage_options)
        self.shuffle_window = None if shuffle_window is None else whole_number("shuffle_window", shuffle_window)

    @cached_property
    def class_names(self) -> list[str] | None:
        """Each class's name, or None without a vocabulary."""
        for name in [self.vocabulary] if self.vocabulary else ["vocabulary.csv", "vocabulary.csv.gz"]:
            location = locate(self.data_dir, name)
            if info := self.storage.info(location):
                with self.storage.local_copy(location, info["size"]) as path:
                    return read_vocabulary(path, self.num_classes)
        if self.vocabulary:
            raise FileNotFoundError(f"There is no vocabulary {location}. A relative path starts from data_dir.")
        return None

    @property
    def indexes(self) -> dict[Split, SplitIndex]:
        """The index of each open split. Its `faults` list what `skip_corrupt` left out."""
        return {split: dataset.index for split, dataset in self.datasets.items() if isinstance(dataset, VideoDataset)}

    def prepare_split(self, split: Split) -> None:
        if self.files[split]:
            self._index(split).build()

    def load_split(self, split: Split) -> VideoDataset | None:
        if not self.files[split]:
            return None
        index = self._index(split)
        vars(self).pop("class_names", None)  # read again, like the shards
        common_kind(self._kinds() | {f"the {split} split": index.kind})
        if index.kind.level == "video" and self.num_segments is not None:
            raise ValueError(
                f"num_segments needs frames, but the {split} split is video-level. Use frame-level shards."
            )
        if faults := index.faults:
            more = f"\n  ... (indexes[{split!r}].faults has them all)" if len(faults) > 10 else ""
            listed = "\n  ".join(faults[:10]) + more
            warnings.warn(f"Left {len(faults)} damaged part(s) out of the {split} split:\n  {listed}", stacklevel=2)
        if split == "train" and self.shuffle_window:
            index.read_whole_shards(self.shuffle_window)
        num_classes = None if split == "predict" else self.num_classes
        return VideoDataset(index, num_classes=num_classes, frame_limit=self.frame_limit)

    def steps(self, split: Split) -> Steps:
        decode: list[Transform] = [] if split == "predict" else [MultiHot(self.num_classes)]
        if common_kind(self._kinds()).level == "frame":
            decode += [Dequantize(pad=self.pad)] if self.dequantize else []
            decode += [Pad()] if self.pad else []
        return Steps(after=[SampleSegments(self.num_segments)] if self.num_segments else [], decode=decode)

    def batching(self, split: Split, batch_size: int | None) -> Batching:
        if split == "train" and self.shuffle_window:
            return WindowShuffle(batch_size or self.default_batch_size, self.indexes[split].starts, self.shuffle_window)
        return super().batching(split, batch_size)

    def describe(self) -> dict[str, Any]:
        kind = common_kind(self._kinds())
        protocol = {
            "dataset": "YouTube-8M",
            **kind._asdict(),
            "num_classes": self.num_classes,
            "num_segments": self.num_segments,
            "departures": self._departures(kind),
        }
        by_split = {split: _split_departures(split, index, kind) for split, index in self.indexes.items()}
        classes = {"num_classes": self.num_classes, "class_names": self.class_names}
        return {**classes, "protocol": protocol, "split_departures": by_split}

    def resume_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("num_segments", "frame_limit", "dequantize")}

    def draw(self, batch: Batch, figure: "Figure") -> None:
        draw_videos(batch, figure, self.class_names)

    def _index(self, split: Split) -> SplitIndex:
        try:
            shards = find_shards(self.storage, self.data_dir, self.files[split])
        except FileNotFoundError as error:
            other_way = (
                "val_files to null" if split == "val" else "try made-up ones: batchwell synthesize youtube8m DIR"
            )
            raise FileNotFoundError(
                f"{error} Set data_dir and {split}_files to your YouTube-8M shards, or {other_way}."
            ) from error
        return SplitIndex(shards, self.storage, self.cache_dir, PUBLISHED_FEATURES, skip_corrupt=self.skip_corrupt)

    def _kinds(self) -> dict[str, RecordKind]:
        return {f"the {split} split": index.kind for split, index in self.indexes.items()}

    def _departures(self, kind: RecordKind) -> list[str]:
        departures = []
        if kind.synthetic:
            departures.append("The data is synthetic.")
        elif kind.release not in _PUBLISHED_VIDEOS:
            departures.append("These are the 2019 segment files, read as whole videos without their ratings.")
        elif self.num_classes != (published := _PUBLISHED_CLASSES[kind.release]):
            departures.append(f"num_classes is {self.num_classes:,}, and the release has {published:,}.")
        if kind.level == "frame" and self.frame_limit != _PUBLISHED_FRAME_LIMIT:
            departures.append(f"Videos are cut at {self.frame_limit} frames, not at {_PUBLISHED_FRAME_LIMIT}.")
        return departures


def _split_departures(split: Split, index: SplitIndex, kind: RecordKind) -> list[str]:
    departures = []
    size = None if kind.synthetic else _PUBLISHED_VIDEOS.get(kind.release, {}).get(split)
    if size not in (None, len(index)):
        departures.append(f"The {split} split has {len(index):,} videos, the benchmark {size:,}.")
    if index.faults:
        departures.append(f"{len(index.faults)} damaged part(s) of the {split} split were left out.")
    if copies := len(index.shard_digests) - len({*index.shard_digests}):
        departures.append(f"{copies} shard(s) of the {split} split start with the same video as another.")
    return departures


def _entries(files: str | Path | Sequence[str | Path] | None) -> list[str]:
    return [str(entry) for entry in ([files] if isinstance(files, str | Path) else without_numpy(files) or [])]
