"""YouTube-8M (Abu-El-Haija et al., 2016; Google, CC BY 4.0), from the original shards."""

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, get_args

import numpy as np

from batchwell.batch.containers import Batch
from batchwell.datamodules.base import BaseDataModule
from batchwell.datamodules.loading.dataset import Indices
from batchwell.datamodules.loading.pipeline import Steps
from batchwell.datamodules.loading.plan import Batching
from batchwell.datamodules.options import LoaderOptions, Split
from batchwell.datamodules.storage.files import Files, is_url, locate
from batchwell.datamodules.storage.folders import data_folder
from batchwell.datamodules.storage.shards import find_shards
from batchwell.datamodules.youtube8m import faults
from batchwell.datamodules.youtube8m.batching import VideoBatching, Window, balancing_weights, checked_weights
from batchwell.datamodules.youtube8m.catalog import Catalog
from batchwell.datamodules.youtube8m.columns import Form
from batchwell.datamodules.youtube8m.dataset import VideoDataset
from batchwell.datamodules.youtube8m.options import FileEntries, Sampling, class_numbers, file_entries, wanted_features
from batchwell.datamodules.youtube8m.picture import draw_videos
from batchwell.datamodules.youtube8m.records import PUBLISHED_FEATURES, RecordKind
from batchwell.datamodules.youtube8m.shards import VIDEO_FORMATS
from batchwell.datamodules.youtube8m.split_index import ALL_FRAMES, SplitIndex
from batchwell.datamodules.youtube8m.vocabulary import read_vocabulary
from batchwell.errors.arguments import one_of, whole_number
from batchwell.saving.plain import without_numpy
from batchwell.transforms.compose import Transform
from batchwell.transforms.dequantize import Dequantize
from batchwell.transforms.multi_hot import MultiHot
from batchwell.transforms.pad import Pad
from batchwell.transforms.segments import SampleSegments

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PUBLISHED_CLASSES = {2017: 4716, 2018: 3862}
_PUBLISHED_VIDEOS: dict[int, dict[Split, int]] = {
    2017: {"train": 4_906_660, "val": 1_401_828, "test": 1_401_828},
    2018: {"train": 3_888_919, "val": 1_112_356, "test": 1_112_356},
}
_PUBLISHED_FRAME_LIMIT = 300

log = logging.getLogger(__name__)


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
            `data_dir`. An entry that starts with `!` takes its shards out of the earlier ones.
        val_files: The same for validation; None trains without, unless `val_share` is set.
        val_share: Without `val_files`, hold out about this share of the training videos, always the same ones.
        test_files: The same for testing; by default the validation split.
        predict_files: The same for predicting.
        features: The features to read, such as `["audio"]`, or a mapping of their names to their widths. By default
            `rgb` and `audio`. Each becomes a field. Other names or widths, and frames of floats, are your own features.
        num_classes: By default the release's: 3,862 since 2018, and 4,716 in 2017. Your own features need it.
        dequantize: Whether frames become floats. If not, they stay uint8, as NeXtVLAD takes them.
        num_segments: Draw one frame from each of this many equal parts of a video, as AttentionCluster does. The draw
            is fresh each training epoch, and fixed in evaluation.
        pad: Whether frames are padded. If not, they are `Ragged`.
        frame_limit: Longer videos are cut to this many frames. By default only YouTube-8M's features are cut, at 300.
        vocabulary: The CSV file of class names; by default `vocabulary.csv` or `.csv.gz` in `data_dir`, if it is there.
        classes: Keep only these classes, by number or name. `labels` then has one column for each, in this order.
        keep_negatives: Whether videos that have none of `classes` stay.
        sampling: `balanced` draws an epoch's training videos so that each class has the same total weight.
        sample_weights: Draw them by these weights instead, one per training video, or by those of a `.npy` file.
        skip_corrupt: Verify every record while indexing, and leave out and report the bad ones.
        storage_options: Keyword arguments for the fsspec file system of URLs, such as `endpoint_url`.
        shuffle_window: Shuffle training within windows of this many shards, which are read whole, and not over the
            whole split. This is for small records on storage that is slow to seek.
    """

    default_batch_size = 128
    scored_fields: tuple[str, ...] = ("labels",)
    compares_test_in_fit = True
    dataset_name = "YouTube-8M"
    published_frame_limit: int | None = _PUBLISHED_FRAME_LIMIT
    task = "videos"  # tells a model which benchmark's scores to take
    vocabulary_names: tuple[str, ...] = ("vocabulary.csv", "vocabulary.csv.gz")
    ways_to_get_shards = (
        "batchwell download youtube8m DIR fetches some, and batchwell synthesize youtube8m DIR makes some up"
    )

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        train_files: FileEntries = "train*",
        val_files: FileEntries = "validate*",
        val_share: float = 0.0,
        test_files: FileEntries = None,
        predict_files: FileEntries = "test*",
        features: list[str] | dict[str, int] | None = None,
        num_classes: int | None = None,
        dequantize: bool = True,
        num_segments: int | None = None,
        pad: bool = True,
        frame_limit: int | None = None,
        vocabulary: str | Path | None = None,
        classes: list[int | str] | None = None,
        keep_negatives: bool = False,
        sampling: Sampling = "shuffle",
        sample_weights: list[float] | str | Path | None = None,
        skip_corrupt: bool = False,
        storage_options: dict[str, Any] | None = None,
        shuffle_window: int | None = None,
        **loader: Unpack[LoaderOptions],
    ) -> None:
        super().__init__(**loader)
        self.storage = Files(storage_options)
        named = self._without_secrets(str(data_dir or os.environ.get("BATCHWELL_DATA", "")))
        self.data_dir = named if is_url(named) else str(data_folder(data_dir))
        if not 0 <= val_share < 1:
            raise ValueError(f"val_share must be from 0 to below 1, but got {val_share}.")
        if val_share and val_files:
            raise ValueError("val_share holds validation out of training. Set val_files to null, or val_share to 0.")
        self.val_share = float(val_share)
        validation = train_files if self.val_share else val_files
        files: dict[Split, FileEntries] = {
            "train": train_files,
            "val": validation,
            "test": validation if test_files is None else test_files,
            "predict": predict_files,
        }
        self.files = {split: [*map(self._without_secrets, file_entries(each))] for split, each in files.items()}
        self._held_out = {"val", *(["test"] if test_files is None else [])}
        self.wanted = wanted_features(features)
        self._given_classes = None if num_classes is None else whole_number("num_classes", num_classes)
        self._published_classes = _PUBLISHED_CLASSES[2018]  # until the records tell their release
        self.dequantize = dequantize
        self.num_segments = None if num_segments is None else whole_number("num_segments", num_segments)
        self.pad = pad
        self.frame_limit = None if frame_limit is None else whole_number("frame_limit", frame_limit)
        self.vocabulary = self._without_secrets(vocabulary) if isinstance(vocabulary, str) else vocabulary
        self.classes = [classes] if isinstance(classes, int | str) else without_numpy(classes)
        self.keep_negatives = keep_negatives
        self.sampling = one_of("sampling", sampling, get_args(Sampling))
        is_file = isinstance(sample_weights, str | Path)
        self.sample_weights = str(Path(str(sample_weights)).expanduser()) if is_file else sample_weights
        if sample_weights is not None and sampling == "balanced":
            raise ValueError("sample_weights and sampling='balanced' both weight the examples. Give one of them.")
        self.skip_corrupt = skip_corrupt
        self.shuffle_window = None if shuffle_window is None else whole_number("shuffle_window", shuffle_window)

    @property
    def num_classes(self) -> int:
        """What the stored class numbers stay below."""
        return self._given_classes or self._published_classes

    @num_classes.setter
    def num_classes(self, count: int) -> None:
        self._given_classes = count

    @cached_property
    def class_names(self) -> list[str] | None:
        """The name of each column of `labels`, or None without a vocabulary."""
        names = self._all_class_names()
        return [names[number] for number in self.class_ids] if names and self.class_ids else names

    @cached_property
    def class_ids(self) -> list[int] | None:
        """The dataset's number for each column of `labels`, or None if every class has its own."""
        return None if self.classes is None else class_numbers(self.classes, self._all_class_names(), self.num_classes)

    @property
    def indexes(self) -> dict[Split, SplitIndex]:
        """The index of each open split. Its `faults` list what `skip_corrupt` left out."""
        return {split: dataset.index for split, dataset in self.datasets.items() if isinstance(dataset, VideoDataset)}

    def prepare_split(self, split: Split) -> None:
        if self.files[split]:
            index = self._index(split)
            index.build()
            if self._needs_catalog(split):
                self._catalog(index).build()

    def load_split(self, split: Split) -> VideoDataset | None:
        if not self.files[split]:
            return None
        index = self._index(split)
        for name in ("class_names", "class_ids"):  # read again, like the shards
            vars(self).pop(name, None)
        if faults.shared_kind({**self.indexes, split: index}).level == "video" and self.num_segments is not None:
            raise ValueError(
                f"num_segments needs frames, but the {split} split is video-level. Use frame-level shards."
            )
        if self._given_classes is None and not index.layout.is_published:
            raise ValueError(
                f"The {split} split has features of your own ({index.layout.describe()}), so the number of classes is "
                "not known. Set num_classes."
            )
        self._published_classes = _PUBLISHED_CLASSES[min(index.kind.release, 2018)]
        faults.warn_of_losses(split, index)
        if split == "train" and self.shuffle_window:
            index.read_whole_shards(self.shuffle_window)
        videos = np.arange(len(index))
        if self.val_share and split in {"train", *self._held_out}:
            if index.faults:
                raise ValueError(
                    f"val_share goes by each video's place in its shard, which a skipped record shifts: "
                    f"{index.faults[0]}. Fetch that shard again, exclude it, or use val_files."
                )
            # By its key, a video stays on its side whichever other shards are there.
            videos = videos[(index.example_keys() / 2.0**64 < self.val_share) == (split != "train")]
        if not len(dataset := self._dataset(split, index, videos)):
            raise ValueError(f"No example of the {split} split is left. Check val_share and classes, or add shards.")
        return dataset

    def steps(self, split: Split) -> Steps:
        fields = next(iter(self.indexes.values())).layout.fields
        decode: list[Transform] = [
            MultiHot(self._num_columns, name) for name in self.scored_fields if split != "predict"
        ]
        quantized = [name for name, feature in fields.items() if feature.form == Form.BYTE_FRAMES]
        decode += [Dequantize(quantized, pad=self.pad)] if quantized and self.dequantize else []
        decode += [Pad()] if self.pad and self._kind().level == "frame" else []
        return Steps(after=[SampleSegments(self.num_segments, [*fields])] if self.num_segments else [], decode=decode)

    def batching(self, split: Split, batch_size: int | None) -> Batching:
        dataset, weights, window = self.dataset(split), None, None
        if split == "train" and self.sample_weights is not None:
            weights = checked_weights(self.sample_weights, len(dataset))
        if split == "train" and isinstance(dataset, VideoDataset):
            if self.sampling == "balanced":
                weights = balancing_weights(*dataset.example_classes(), len(dataset))
            if self.shuffle_window:
                window = Window(self.shuffle_window, np.diff(dataset.videos.searchsorted(dataset.index.starts)))
        return VideoBatching(batch_size or self.default_batch_size, weights, window)

    def describe(self) -> dict[str, Any]:
        choices = {
            "features": self.wanted.keys() != PUBLISHED_FEATURES.keys() and list(self.wanted),
            "val_share": self.val_share,
            "sampling": "weighted" if self.sample_weights is not None else self.sampling != "shuffle" and self.sampling,
            "shuffle_window": self.shuffle_window,
        }
        protocol = {
            "dataset": "own features" if self._has_own_features else self.dataset_name,
            **self._kind()._asdict(),
            "num_classes": self._num_columns,
            "num_segments": self.num_segments,
            **{name: value for name, value in choices.items() if value},
            "departures": self._departures(self._kind()),
        }
        if self._has_own_features:
            del protocol["release"]
        return {
            "task": self.task,
            "own_features": self._has_own_features,
            "features": list(self.wanted),
            "num_classes": self._num_columns,
            "class_names": self.class_names,
            "class_ids": self.class_ids,
            "protocol": protocol,
            "split_departures": {split: self._split_departures(split, index) for split, index in self.indexes.items()},
        }

    def resume_settings(self) -> dict[str, Any]:
        limit, index = self.frame_limit, self.indexes.get("train")
        # Where a cut at 300 changes nothing, it counts as made: runs of version 0.2.0 always had one, and can resume.
        if limit is None and (
            index is None or self._frame_limit(index) or not index.has_video_over(_PUBLISHED_FRAME_LIMIT)
        ):
            limit = _PUBLISHED_FRAME_LIMIT
        return {"num_segments": self.num_segments, "frame_limit": limit, "dequantize": self.dequantize}

    def restore_defaults(self, version: int, given: Collection[str]) -> None:
        if "num_classes" not in given:
            self.num_classes = self._given_classes or _PUBLISHED_CLASSES[2018]
        if "frame_limit" not in given:
            self.frame_limit = self.frame_limit or _PUBLISHED_FRAME_LIMIT

    def draw(self, batch: Batch, figure: "Figure") -> None:
        draw_videos(batch, figure, list(self.wanted), self.class_names)

    # What the other datasets in this format replace.

    def _root(self) -> str:
        return self.data_dir

    def _needs_catalog(self, split: Split) -> bool:
        return self._drops_negatives(split) or (split == "train" and self.sampling == "balanced")

    def _catalog(self, index: SplitIndex) -> Catalog:
        return Catalog(index, self._frame_limit(index) or ALL_FRAMES)

    def _dataset(self, split: Split, index: SplitIndex, videos: Indices) -> VideoDataset:
        num_classes = None if split == "predict" else self.num_classes
        dataset = VideoDataset(index, self._catalog(index), videos, num_classes=num_classes, class_ids=self.class_ids)
        if num_classes:
            faults.require_labels(split, index)
        if self._drops_negatives(split):
            dataset.videos = videos[np.unique(dataset.example_classes()[1])]
            log.info("%d of the %d examples of the %s split have one of the classes.", len(dataset), len(videos), split)
        return dataset

    def _published_sizes(self, split: Split) -> Sequence[int]:
        size = _PUBLISHED_VIDEOS.get(self._kind().release, {}).get(split)
        return [size] if size else []

    def _release_departures(self, kind: RecordKind) -> list[str]:
        if kind.release not in _PUBLISHED_VIDEOS:
            return ["These are the 2019 segment files, read as whole videos without their ratings."]
        if self.num_classes != (published := _PUBLISHED_CLASSES[kind.release]):
            return [f"num_classes is {self.num_classes:,}, and the release has {published:,}."]
        return []

    def _label_departures(self, split: Split, index: SplitIndex) -> list[str]:
        return faults.label_departures(split, index)

    # What all of them share.

    @property
    def _num_columns(self) -> int:
        return len(self.class_ids) if self.class_ids else self.num_classes

    @property
    def _has_own_features(self) -> bool:
        return any(map(self._is_own, self.indexes.values()))

    def _is_own(self, index: SplitIndex) -> bool:
        # Google's extractor gives anyone's videos the published layout, but not YouTube-8M's classes.
        has_other_classes = self.task == "videos" and self.num_classes < _PUBLISHED_CLASSES[2018]
        return not index.layout.is_published or (has_other_classes and not index.kind.synthetic)

    def _frame_limit(self, index: SplitIndex) -> int | None:
        return self.frame_limit or (None if self._is_own(index) else self.published_frame_limit)

    def _without_secrets(self, entry: str) -> str:
        location = entry.removeprefix("!")
        return entry.removesuffix(location) + self.storage.credentials.strip(location)

    def _drops_negatives(self, split: Split) -> bool:
        return self.classes is not None and not self.keep_negatives and split != "predict"

    def _all_class_names(self) -> list[str] | None:
        with self._side_file([self.vocabulary] if self.vocabulary else self.vocabulary_names) as path:
            if self.vocabulary and not path:
                location = locate(self.data_dir, self.vocabulary)
                raise FileNotFoundError(f"There is no vocabulary {location}. A relative path starts from data_dir.")
            return read_vocabulary(path, self.num_classes) if path else None

    @contextmanager
    def _side_file(self, names: Sequence[str | Path]) -> Iterator[Path | None]:
        """The first of these files that lies in `data_dir`."""
        for location in (locate(self.data_dir, name) for name in names):
            if self.storage.stamp(location):
                with self.storage.local_copy(location) as path:
                    yield path
                return
        yield None

    def _index(self, split: Split) -> SplitIndex:
        try:
            shards = find_shards(self.storage, self._root(), self.files[split], VIDEO_FORMATS)
        except FileNotFoundError as error:
            option = "train" if self.val_share and split in self._held_out else split
            other_way = ", or val_files to null" if option == "val" else f". {self.ways_to_get_shards}"
            raise FileNotFoundError(
                f"{error} Set data_dir and {option}_files to your {self.dataset_name} shards{other_way}."
            ) from error
        return SplitIndex(shards, self.storage, self.cache_dir, self.wanted, skip_corrupt=self.skip_corrupt)

    def _kind(self) -> RecordKind:
        return faults.shared_kind(self.indexes)

    def _departures(self, kind: RecordKind) -> list[str]:
        if self._has_own_features:
            departures, published = [f"The features {list(self.wanted)} are not the benchmark's."], None
        else:
            departures = ["The data is synthetic."] if kind.synthetic else self._release_departures(kind)
            published = self.published_frame_limit
        if kind.level == "frame" and (limit := self.frame_limit) and limit != published:
            if published:
                departures.append(f"Videos are cut at {limit} frames, not at {published}.")
            elif any(index.has_video_over(limit) for index in self.indexes.values()):
                departures.append(f"Videos are cut at {limit} frames.")
        if self.classes is not None:
            departures.append(f"classes keeps {len(self.classes):,} of the {self.num_classes:,} classes.")
        return departures

    def _split_departures(self, split: Split, index: SplitIndex) -> list[str]:
        departures, is_published = [], not (self._kind().synthetic or self._has_own_features)
        if self.val_share and split in self._held_out:
            departures.append(f"The {split} split is held out of the training files, and is no published one.")
        elif is_published and (sizes := self._published_sizes(split)) and len(index) not in sizes:
            published = " or ".join(f"{size:,}" for size in sizes)
            departures.append(f"The {split} split has {len(index):,} {self.task}, the benchmark {published}.")
        departures += faults.shard_departures(split, index)
        return departures if split == "predict" else departures + self._label_departures(split, index)
