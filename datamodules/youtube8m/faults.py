"""What may be wrong with a split's shards, as errors, warnings and departures."""

import warnings
from collections.abc import Mapping
from pathlib import PurePath

from batchwell.datamodules.options import Split
from batchwell.datamodules.youtube8m.records import RecordKind
from batchwell.datamodules.youtube8m.split_index import SplitIndex, common_kind

_UNLABELLED = "Some shards of the {split} split have no labels, such as {shard}."
_LOST_TO_CASE = (
    "No two files of the {split} split have names that differ only by case, though the dataset's do. This copy has "
    "lost files on a case-insensitive disk; unpack it again on a case-sensitive one."
)


def shared_kind(indexes: Mapping[Split, SplitIndex]) -> RecordKind:
    """The kind of all splits. It refuses splits whose levels, releases or features differ."""
    kind = common_kind({f"the {split} split": index.kind for split, index in indexes.items()})
    (first, model), *others = indexes.items()
    for split, index in others:
        if index.layout.fields != model.layout.fields:
            raise ValueError(
                f"The {split} split has {index.layout.describe()}, but the {first} split has "
                f"{model.layout.describe()}. Use shards of one kind."
            )
    return kind


def warn_of_losses(split: Split, index: SplitIndex) -> None:
    """Warns of records and files that are not there to be read."""
    if faults := index.faults:
        more = f"\n  ... (indexes[{split!r}].faults has them all)" if len(faults) > 10 else ""
        listed = "\n  ".join(faults[:10]) + more
        warnings.warn(f"Left {len(faults)} damaged part(s) out of the {split} split:\n  {listed}", stacklevel=2)
    if index.lost_files_to_case:
        warnings.warn(_LOST_TO_CASE.format(split=split), stacklevel=2)


def require_labels(split: Split, index: SplitIndex) -> None:
    """Refuses a split without labels, and warns of one in which some shards have none."""
    if index.is_unlabelled:
        raise ValueError(
            f"The videos of the {split} split have no labels, as in {index.unlabelled_shard}. YouTube-8M's test shards "
            "are only for predicting; train and score on the train and validate shards."
        )
    if shard := index.unlabelled_shard:
        warnings.warn(_UNLABELLED.format(split=split, shard=shard), stacklevel=2)


def label_departures(split: Split, index: SplitIndex) -> list[str]:
    """A sentence if some shards have no labels."""
    shard = index.unlabelled_shard
    return [_UNLABELLED.format(split=split, shard=PurePath(shard).name)] if shard else []


def shard_departures(split: Split, index: SplitIndex) -> list[str]:
    """One sentence each for shards that are lost, damaged or repeated."""
    departures = [_LOST_TO_CASE.format(split=split)] if index.lost_files_to_case else []
    if index.faults:
        departures.append(f"{len(index.faults)} damaged part(s) of the {split} split were left out.")
    if copies := len(index.shard_digests) - len({*index.shard_digests}):
        departures.append(f"{copies} shard(s) of the {split} split start with the same video as another.")
    return departures
