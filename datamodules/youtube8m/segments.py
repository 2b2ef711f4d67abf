"""YouTube-8M Segments (Google, 2019; CC BY 4.0): five-second parts of videos, in which people have rated classes."""

from pathlib import Path
from typing import Any, Unpack

from batchwell.datamodules.youtube8m.corpus import Corpus
from batchwell.datamodules.youtube8m.datamodule import YouTube8MDataModule
from batchwell.datamodules.youtube8m.options import FileEntries, ShardOptions
from batchwell.datamodules.youtube8m.segment_dataset import CLASS_LIST, SegmentDataset
from batchwell.scores.facts.video import SegmentFacts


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

    corpus = Corpus(
        SegmentFacts,
        ways_to_get_shards=(
            "batchwell download youtube8m DIR --release 2019 fetches some, and batchwell synthesize youtube8m DIR "
            "--level segment makes some up"
        ),
        dataset=SegmentDataset,
        class_list=CLASS_LIST,
    )
    scored_fields = ("labels", "rated")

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

    def apply_saved_spec(self, spec: dict[str, Any]) -> None:
        # The folder of the test shards need not list the classes.
        if self.classes is not None or spec.get("task") != self.corpus.facts.task or len(self.datasets) != 1:
            return
        if isinstance(dataset := self.datasets.get("predict"), SegmentDataset):
            self.class_ids, self.class_names = spec["class_ids"], spec["class_names"]
            dataset.classes = dataset.classes._replace(ids=self.class_ids)
