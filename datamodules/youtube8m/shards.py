"""What the names of video shards say about them."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from batchwell.datamodules.storage.shards import Shard, ShardFormats, stem_and_suffix

_PICKLE_SUFFIXES = (".pkl", ".pickle")
_CODED_NAME = re.compile(r"(?:train|validate|test)?([\w-]{2})\.tfrecord$")
_CODES_TO_EXPECT_A_PAIR = 300  # among so many of 4,096 codes, some would differ only by case

VIDEO_FORMATS = ShardFormats((".tfrecord", ".tfrecords", ".tfrec", *_PICKLE_SUFFIXES), ".tfrecord or .pkl")


def is_pickle(shard: Shard) -> bool:
    """Whether a shard is one of PaddleVideo's pickles, and no TFRecord file."""
    return stem_and_suffix(shard.location)[1] in _PICKLE_SUFFIXES


def lost_files_to_case(locations: Sequence[str]) -> bool:
    """Whether files that are named by two-character codes look like what a case-insensitive disk keeps of them."""
    codes = {match[1] for location in locations if (match := _CODED_NAME.match(PurePath(location).name))}
    return len({code.lower() for code in codes}) == len(codes) >= _CODES_TO_EXPECT_A_PAIR
