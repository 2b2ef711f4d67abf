"""Five-frame segments of videos, with the classes that people have rated in them."""

import warnings
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from batchwell.batch.containers import Batch, Ragged
from batchwell.batch.offsets import array_offsets, ranges_end_to_end
from batchwell.batch.rows import gather_sequences
from batchwell.datamodules.loading.dataset import Indices
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.youtube8m.catalog import Catalog
from batchwell.datamodules.youtube8m.columns import Feature, Form
from batchwell.datamodules.youtube8m.dataset import VideoDataset, kept_classes

SEGMENT_FRAMES = 5
RATINGS = (
    Feature("segment_start_times", Form.INTEGERS),
    Feature("segment_labels", Form.INTEGERS),
    Feature("segment_scores", Form.FLOATS),
)


class SegmentDataset(VideoDataset):
    """The rated segments of some videos, in order, or all their segments if `num_classes` is None.

    An example has each feature, `id`, the classes that are `rated`, and among those the `labels` that are present.

    Attributes:
        starts: Each example's first frame.
        num_past_the_end: How many ratings were left out, since their video has no frame where they start.
    """

    def __init__(
        self, catalog: Catalog, videos: Indices, *, num_classes: int | None, class_ids: Sequence[int] | None
    ) -> None:
        super().__init__(catalog.index, catalog, videos, num_classes=num_classes, class_ids=class_ids)
        self.num_past_the_end = 0
        if num_classes is None:
            counts = -(-catalog.frame_counts[videos] // SEGMENT_FRAMES)
            self.videos = videos.repeat(counts)
            self.starts = ranges_end_to_end(np.zeros_like(counts), counts)[0] * SEGMENT_FRAMES
            return
        ratings, is_present = self._ratings(videos)
        segments, counts = np.unique(ratings[:, :2], axis=0, return_counts=True)
        self.videos, self.starts = segments.T.copy()
        self._rating_offsets, self._rated = array_offsets(counts), ratings[:, 2]
        self._present = np.where(is_present, self._rated, -1)

    @cached_property
    def fingerprint(self) -> str:
        return self.index.fingerprint + digest(self.videos, self.starts, np.array(self.class_ids or ()))

    def read(self, indices: Indices) -> Batch:
        videos, rows = np.unique(self.videos[indices], return_inverse=True)
        whole, starts = self.index.read(videos, self.catalog.max_frames), self.starts[indices]
        batch: Batch = {}
        for name in self.index.layout.fields:
            offsets = whole[name].offsets[0].numpy()
            firsts = offsets[rows] + starts
            lengths = np.minimum(offsets[rows + 1] - firsts, SEGMENT_FRAMES)
            frames = gather_sequences(whole[name].values.numpy(), firsts, lengths)
            batch[name] = Ragged(frames, (torch.from_numpy(array_offsets(lengths)),))
        if self.num_classes is not None:
            ratings, offsets = ranges_end_to_end(self._rating_offsets[indices], self._rating_offsets[indices + 1])
            batch["labels"] = kept_classes(self._present[ratings], offsets)
            batch["rated"] = kept_classes(self._rated[ratings], offsets)
        return {**batch, "id": self.ids(indices)}

    def ids(self, indices: Indices) -> list[str]:
        """`video:start` for these examples."""
        parts = zip(self.catalog.ids(self.videos[indices]), self.starts[indices].tolist(), strict=True)
        return [f"{video}:{start}" for video, start in parts]

    def example_classes(self) -> tuple[Indices, Indices]:
        return self._rated, np.arange(len(self)).repeat(np.diff(self._rating_offsets))

    def _ratings(self, videos: Indices) -> tuple[Indices, np.ndarray]:
        """Sorted rows of a video, a start and a class, and whether each class is present."""
        (starts, owners), (classes, _), (scores, _) = columns = [self.catalog.numbers(each.key) for each in RATINGS]
        counts = np.stack([np.bincount(of, minlength=len(self.index)) for _, of in columns])
        if len(uneven := np.flatnonzero((counts != counts[0]).any(0))):
            raise ValueError(
                f"{self.index.place(uneven[0])}: {', '.join(each.key for each in RATINGS)} must be equally long, "
                f"but have {counts[:, uneven[0]].tolist()} values. Fetch the file again."
            )
        places = self.class_places(classes, owners)
        is_wanted = np.isin(owners, videos) & (places >= 0)
        is_inside = (starts >= 0) & (starts < self.catalog.frame_counts[owners])
        if len(outside := np.flatnonzero(is_wanted & ~is_inside)):
            self.num_past_the_end = len(outside)
            warnings.warn(
                f"Left out {len(outside):,} rating(s) that start outside their video's frames, as at second "
                f"{starts[outside[0]]} in {self.index.place(owners[outside[0]])}.",
                stacklevel=2,
            )
        kept = np.flatnonzero(is_wanted & is_inside)[::-1]  # of two ratings of the same thing, the last counts
        ratings, firsts = np.unique(np.column_stack([owners, starts, places])[kept], axis=0, return_index=True)
        return ratings, scores[kept[firsts]] > 0
