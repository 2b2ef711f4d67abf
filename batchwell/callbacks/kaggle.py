"""Predictions in the formats of Kaggle's YouTube-8M challenges."""

import re
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from batchwell.callbacks.predictions import PredictionWriter
from batchwell.datamodules.youtube8m.segments import SegmentDataset
from batchwell.models.metrics.ranking import ClassRanking, index_of, ranking_keys
from batchwell.models.metrics.segments import MAX_SEGMENTS

_SAFE_ID = re.compile(r"[A-Za-z0-9_-]+")


class KaggleWriter(PredictionWriter):
    """Writes `submission.csv`, in the format of the challenge that the data is of.

    For videos, a line has the id and then classes and scores in pairs. For segments, it has a class and then its
    100,000 best segments, in memory that does not grow beyond those. Both are best first. Neither format has quoting,
    so an id outside `[A-Za-z0-9_-]` is refused.

    Args:
        path: By default `submission.csv` in the Trainer's `default_root_dir`.
    """

    file_name = "submission.csv"
    header = "VideoId,LabelConfidencePairs"
    max_segments = MAX_SEGMENTS

    _ranking: ClassRanking | None = None

    def line(self, row: dict[str, Any]) -> str:
        if not row.keys() >= {"id", "classes", "scores"}:
            raise ValueError(
                f"KaggleWriter needs the id, classes and scores that VideoClassifier predicts, but got {list(row)}."
            )
        pairs = " ".join(f"{label} {score:g}" for label, score in zip(row["classes"], row["scores"], strict=True))
        return f"{_safe(row['id'])},{pairs}"

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._ranking = None
        if _segments(trainer) is None:
            super().on_predict_start(trainer, pl_module)

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        if _segments(trainer) is None:
            super().on_predict_batch_end(trainer, pl_module, outputs, batch)
            return
        scores = outputs["probabilities"] if "probabilities" in outputs else getattr(outputs, "probabilities", None)
        if scores is None:
            raise ValueError("To rank segments, KaggleWriter needs `probabilities` of all classes from predict_step.")
        for name in batch["id"]:
            _safe(name.rpartition(":")[0])
        self._ranking = self._ranking or ClassRanking(scores.shape[1], self.max_segments)
        self._ranking.add(ranking_keys(scores, batch["index"]))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._ranking and (segments := _segments(trainer)):
            ranking, self._ranking = self._ranking, None
            self._write(trainer, _segment_lines(ranking, segments, is_written=trainer.is_global_zero))
        else:
            super().on_predict_end(trainer, pl_module)


def _segments(trainer: Trainer) -> SegmentDataset | None:
    dataset = getattr(trainer.predict_dataloaders, "dataset", None)
    return dataset if isinstance(dataset, SegmentDataset) else None


def _segment_lines(ranking: ClassRanking, segments: SegmentDataset, *, is_written: bool) -> Iterator[str]:
    yield "Class,Segments\n"
    for place, keys in enumerate(ranking.best()):
        if is_written:
            number = segments.classes.ids[place] if segments.classes.ids else place
            yield f"{number},{' '.join(segments.ids(index_of(keys)))}\n"


def _safe(video_id: str) -> str:
    if not _SAFE_ID.fullmatch(video_id):
        raise ValueError(
            f"The video id {video_id!r} cannot go into Kaggle's CSV, which takes only A-Z, a-z, 0-9, _ and -. "
            "Leave KaggleWriter out: predictions.jsonl takes any id."
        )
    return video_id
