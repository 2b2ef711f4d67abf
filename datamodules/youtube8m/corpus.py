"""What sets one dataset in YouTube-8M's format apart from the others."""

from typing import NamedTuple

from batchwell.datamodules.youtube8m.dataset import ShardDataset, VideoDataset
from batchwell.scores.facts.video import VideoFacts


class Corpus(NamedTuple):
    """A datamodule's description of its data.

    Attributes:
        facts: The benchmark's name and rules.
        ways_to_get_shards: Ends the error for files that are not there.
        dataset: Makes examples of the records.
        vocabulary_names: The usual files of class names in `data_dir`, of which the first that is there is read.
        class_list: The file in `data_dir` that lists which classes have a column, if only some do.
        archive_folder: What the published archive unpacks to. If `data_dir` holds it, the shards are looked for there.
    """

    facts: type[VideoFacts]
    ways_to_get_shards: str
    dataset: type[ShardDataset] = VideoDataset
    vocabulary_names: tuple[str, ...] = ("vocabulary.csv", "vocabulary.csv.gz")
    class_list: str | None = None
    archive_folder: str | None = None
