"""YouTube-8M Segments (Google, 2019; CC BY 4.0): five-second parts of videos, in which people have rated classes."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from batchwell.datamodules.loading.dataset import Indices
from batchwell.datamodules.options import Split
from batchwell.datamodules.youtube8m.catalog import Catalog
from batchwell.datamodules.youtube8m.datamodule import YouTube8MDataModule
from batchwell.datamodules.youtube8m.options import FileEntries, ShardOptions, class_numbers
from batchwell.datamodules.youtube8m.records import RecordKind
from batchwell.datamodules.youtube8m.segment_dataset import RATINGS, SegmentDataset
from batchwell.datamodules.youtube8m.split_index import ALL_FRAMES, SplitIndex
from batchwell.datamodules.youtube8m.vocabulary import read_classes

log = logging.getLogger(__name__)

_CLASS_LIST = "segment_label_ids.csv"


class YouTube8MSegmentsDataModule(YouTube8MDataModule):
    """The 2019 release. Only its validate videos have ratings, so training and scoring share those out.

    An example is up to five frames of `rgb` and `audio`, as in `YouTube8MDataModule`. `rated` is 1 at the classes that
    were rated in it, and `labels` at those of them that are present; both are float32 `[B, 1000]`. `id` is
    `video:start`. To predict, each video is cut into all its segments.

    The 1,000 classes are those of `segment_label_ids.csv` in `data_dir`, else those of the vocabulary.

    Args:
        data_dir: The folder or URL of the shards; by default `BATCHWELL_DATA`, else the user's data folder.
        train_files: A glob, a file, a folder or a file list, or a list of such, relative to `data_dir`.
        val_files: Files to validate on, in place of a share of training.
        val_share: About this share of the training videos is held out, always the same ones.
        test_files: The files that are scored; by default the validation split.
        predict_files: The files to predict.
        features: The features to read; by default `rgb` and `audio`.
        num_classes: What the stored class numbers stay below: by default 3,862. Your own features need it.
    """

    dataset_name = "YouTube-8M Segments"
    task = "segments"
    scored_fields = ("labels", "rated")
    ways_to_get_shards = (
        "batchwell download youtube8m DIR --release 2019 fetches some, and batchwell synthesize youtube8m DIR "
        "--level segment makes some up"
    )

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        train_files: FileEntries = "validate*",
        val_files: FileEntries = None,
        val_share: float = 0.1,
        test_files: FileEntries = None,
        predict_files: FileEntries = "test*",
        features: list[str] | dict[str, int] | None = None,
        num_classes: int | None = None,
        **options: Unpack[ShardOptions],
    ) -> None:
        super().__init__(
            data_dir,
            train_files=train_files,
            val_files=val_files,
            val_share=0 if val_files else val_share,
            test_files=test_files,
            predict_files=predict_files,
            features=features,
            num_classes=num_classes,
            **options,
        )

    @cached_property
    def class_ids(self) -> list[int] | None:
        """The 2018 number of each column of `labels`, or None if no file lists the classes."""
        if self.classes is not None:
            return class_numbers(self.classes, self._all_class_names(), self.num_classes)
        with self._side_file([_CLASS_LIST, *([self.vocabulary] if self.vocabulary else self.vocabulary_names)]) as path:
            return sorted(read_classes(path, self.num_classes, needs_names=False)) if path else None

    def apply_saved_spec(self, spec: dict[str, Any]) -> None:
        # The folder of the test shards need not list the classes.
        dataset = self.datasets.get("predict")
        if (
            self.classes is None
            and spec.get("task") == self.task
            and isinstance(dataset, SegmentDataset)
            and len(self.datasets) == 1
        ):
            dataset.class_ids = self.class_ids = spec["class_ids"]
            self.class_names = spec["class_names"]

    def _needs_catalog(self, split: Split) -> bool:
        return True

    def _catalog(self, index: SplitIndex) -> Catalog:
        return Catalog(index, self._frame_limit(index) or ALL_FRAMES, RATINGS)

    def _dataset(self, split: Split, index: SplitIndex, videos: Indices) -> SegmentDataset:
        catalog, num_classes = self._catalog(index), None if split == "predict" else self.num_classes
        if index.kind.level != "frame":
            raise ValueError(f"Segments need frames, but the {split} split is video-level. Use the 2019 shards.")
        if num_classes and not len(catalog.numbers("segment_labels")[0]):
            raise ValueError(
                f"The videos of the {split} split have no segment labels. Only the 2019 validate shards have them."
            )
        if not self.class_ids and not self.datasets and index.layout.is_published:
            log.warning("There is no %s in data_dir, so labels has a column for every class.", _CLASS_LIST)
        if num_classes and self.classes is None and self.class_ids:
            unlisted = np.setdiff1d(catalog.numbers("segment_labels")[0], self.class_ids)
            if len(unlisted):
                raise ValueError(
                    f"The {split} split rates class {unlisted[0]}, which the list of classes in data_dir does not "
                    f"have. Use the 2019 release's {_CLASS_LIST}, or choose some with the option classes."
                )
        return SegmentDataset(catalog, videos, num_classes=num_classes, class_ids=self.class_ids)

    def _published_sizes(self, split: Split) -> Sequence[int]:
        return []

    def _release_departures(self, kind: RecordKind) -> list[str]:
        return ["The published scores are on test segments whose ratings were never released."]

    def _label_departures(self, split: Split, index: SplitIndex) -> list[str]:
        count = getattr(self.dataset(split), "num_past_the_end", 0)
        return [f"{count:,} rating(s) of the {split} split start outside their video, and were left out."] * bool(count)
