"""Predictions in the format of Kaggle's YouTube-8M challenges of 2017 and 2018."""

import re
from typing import Any

from batchwell.callbacks.predictions import PredictionWriter

_SAFE_ID = re.compile(r"[A-Za-z0-9_-]+")


class KaggleWriter(PredictionWriter):
    """Writes `submission.csv`: each video's id, then its classes and scores in pairs, best first.

    The format has no quoting, so an id outside `[A-Za-z0-9_-]` is refused.

    Args:
        path: By default `submission.csv` in the Trainer's `default_root_dir`.
    """

    file_name = "submission.csv"
    header = "VideoId,LabelConfidencePairs"

    def line(self, row: dict[str, Any]) -> str:
        if not row.keys() >= {"id", "classes", "scores"}:
            raise ValueError(
                f"KaggleWriter needs the id, classes and scores that VideoClassifier predicts, but got {list(row)}."
            )
        if not _SAFE_ID.fullmatch(row["id"]):
            raise ValueError(
                f"The video id {row['id']!r} cannot go into Kaggle's CSV, which takes only A-Z, a-z, 0-9, _ and -. "
                "Leave KaggleWriter out: predictions.jsonl takes any id."
            )
        pairs = " ".join(f"{label} {score:g}" for label, score in zip(row["classes"], row["scores"], strict=True))
        return f"{row['id']},{pairs}"
