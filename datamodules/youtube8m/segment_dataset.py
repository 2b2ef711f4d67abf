"""Five-frame segments of videos, with the classes that people have rated in them."""

import warnings

import numpy as np
import torch
from numpy.typing import NDArray

from batchwell.batch.containers import Batch, Ragged
from batchwell.batch.offsets import array_offsets, ranges_end_to_end
from batchwell.batch.rows import gather_sequences
from batchwell.datamodules.loading.dataset import Indices
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.options import Split
from batchwell.datamodules.storage.table import Table
from batchwell.datamodules.youtube8m.catalog import Catalog
from batchwell.datamodules.youtube8m.columns import Feature, Form
from batchwell.datamodules.youtube8m.dataset import ShardDataset, kept_items
from batchwell.datamodules.youtube8m.records import ragged
from batchwell.datamodules.youtube8m.vocabulary import Classes

SEGMENT_FRAMES = 5
CLASS_LIST = "segment_label_ids.csv"


class SegmentDataset(ShardDataset):
    """The rated segments of a split's videos, in order, or all their segments in the split to predict.

    An example has each feature, `id`, the classes that are `rated`, and among those the `labels` that are present.
    """

    catalog_lists = (
        Feature("segment_start_times", Form.INTEGERS),
        Feature("segment_labels", Form.INTEGERS),
        Feature("segment_scores", Form.FLOATS),
    )

    def __init__(self, split: Split, catalog: Catalog, classes: Classes) -> None:
        super().__init__(split, catalog, classes)
        if self.index.kind.level != "frame":
            raise ValueError(f"Segments need frames, but the {split} split is video-level. Use the 2019 shards.")
        self._columns = catalog.open().columns
        if split == "predict":
            self._cut_every_video()
        else:
            self._find_rated_segments()

    def __len__(self) -> int:
        return len(self._videos)

    def read(self, indices: Indices) -> Batch:
        videos, rows = np.unique(self._videos[indices], return_inverse=True)
        whole, starts = self.index.read(videos, self.catalog.max_frames), self._starts[indices]
        batch: Batch = {}
        for name in self.index.layout.fields:
            offsets = whole[name].offsets[0].numpy()
            firsts = offsets[rows] + starts
            lengths = np.minimum(offsets[rows + 1] - firsts, SEGMENT_FRAMES)
            batch[name] = ragged(gather_sequences(whole[name].values.numpy(), firsts, lengths), lengths)
        return {**batch, **self._ratings.read(indices), "id": self.ids(indices)}

    def ids(self, indices: Indices) -> list[str]:
        """`video:start` for these examples."""
        parts = zip(self._columns["id"].read(self._videos[indices]), self._starts[indices].tolist(), strict=True)
        return [f"{video}:{start}" for video, start in parts]

    def fingerprint_of(self, rows: Indices) -> str:
        segments = digest(self._videos[rows], self._starts[rows], np.array(self.classes.ids or ()))
        return self.index.table.fingerprint + segments

    def example_videos(self) -> Indices:
        return self._videos

    def example_classes(self) -> Ragged:
        rated: Ragged = self._ratings.columns["rated"].read(np.arange(len(self)))
        return rated

    def check_labels(self, is_used: NDArray[np.bool_]) -> None:
        rated = self._columns["segment_labels"].values
        if not len(rated):
            raise ValueError(
                f"The videos of the {self.split} split have no segment labels. Only the 2019 validate shards have them."
            )
        if self.classes.ids and not self.classes.are_chosen and len(unlisted := np.setdiff1d(rated, self.classes.ids)):
            raise ValueError(
                f"The {self.split} split rates class {unlisted[0]}, which the list of classes in data_dir does not "
                f"have. Use the 2019 release's {CLASS_LIST}, or choose some with the option classes."
            )
        outside = self._outside[is_used[self._outside[:, 0]]]
        self.num_outside_ratings = len(outside)
        if len(outside):
            video, start, _ = outside[0]
            warnings.warn(
                f"Left out {len(outside):,} rating(s) that start outside their video's frames, as at second "
                f"{start} in {self.index.place(video)}.",
                stacklevel=2,
            )

    def _cut_every_video(self) -> None:
        counts = (self._columns["num_frames"].values + SEGMENT_FRAMES - 1) // SEGMENT_FRAMES
        self._videos = np.arange(len(counts)).repeat(counts)
        self._starts = ranges_end_to_end(np.zeros_like(counts), counts)[0] * SEGMENT_FRAMES
        self._ratings = Table({})

    def _find_rated_segments(self) -> None:
        ratings, is_present = self._stored_ratings()
        videos, starts, columns = ratings.T
        is_inside = (starts >= 0) & (starts < self._columns["num_frames"].values[videos])
        self._outside = ratings[(columns >= 0) & ~is_inside]

        kept = np.flatnonzero((columns >= 0) & is_inside)[::-1]  # of two ratings of the same thing, the last counts
        ratings, firsts = np.unique(ratings[kept], axis=0, return_index=True)
        segments, counts = np.unique(ratings[:, :2], axis=0, return_counts=True)
        self._videos, self._starts = segments.T.copy()
        rated = ratings[:, 2].copy()
        labels = kept_items(rated, is_present[kept[firsts]], array_offsets(counts))
        self._ratings = Table({"labels": labels, "rated": ragged(torch.from_numpy(rated), counts)})

    def _stored_ratings(self) -> tuple[Indices, NDArray[np.bool_]]:
        """Rows of a video, a start and a class's column, and whether each class is present."""
        keys = [feature.key for feature in self.catalog_lists]
        counts = np.stack([self._columns[key].lengths for key in keys])
        if len(uneven := np.flatnonzero((counts != counts[0]).any(0))):
            raise ValueError(
                f"{self.index.place(uneven[0])}: {', '.join(keys)} must be equally long, "
                f"but have {counts[:, uneven[0]].tolist()} values. Fetch the file again."
            )
        videos = np.arange(len(self.index))
        starts, classes, scores = (self._columns[key].read(videos) for key in keys)
        ratings = [videos.repeat(counts[0]), starts.values.numpy(), self._class_columns(classes, videos)]
        return np.column_stack(ratings), scores.values.numpy() > 0
