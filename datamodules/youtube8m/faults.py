"""What may be wrong with the splits' shards, as errors and warnings."""

import warnings
from collections.abc import Mapping

from batchwell.datamodules.options import Split
from batchwell.datamodules.youtube8m.dataset import ShardDataset
from batchwell.datamodules.youtube8m.records import RecordKind, common_kind
from batchwell.datamodules.youtube8m.split_index import SplitIndex
from batchwell.scores.facts.video import LOST_TO_CASE, ShardFacts

_FAULTS_SHOWN = 10


def shared_kind(indexes: Mapping[Split, SplitIndex]) -> RecordKind:
    """The kind of all splits. It refuses splits whose levels, releases or features differ."""
    kind = common_kind({f"the {split} split": index.kind for split, index in indexes.items()})
    (first_split, first), *others = indexes.items()
    for split, index in others:
        if index.layout.fields != first.layout.fields:
            raise ValueError(
                f"The {split} split has {index.layout.describe()}, but the {first_split} split has "
                f"{first.layout.describe()}. Use shards of one kind."
            )
    return kind


def warn_of_losses(split: Split, index: SplitIndex) -> None:
    """Warns of records and files that are not there to be read."""
    if faults := index.faults:
        more = f"\n  ... (indexes[{split!r}].faults has them all)" if len(faults) > _FAULTS_SHOWN else ""
        listed = "\n  ".join(faults[:_FAULTS_SHOWN]) + more
        warnings.warn(f"Left {len(faults)} damaged part(s) out of the {split} split:\n  {listed}", stacklevel=2)
    if index.lost_files_to_case:
        warnings.warn(LOST_TO_CASE.format(split=split), stacklevel=2)


def shard_facts(dataset: ShardDataset, *, is_held_out: bool) -> ShardFacts:
    """The size and the faults of a split, for its protocol."""
    index = dataset.index
    return ShardFacts(
        num_videos=len(index),
        is_held_out=is_held_out,
        lost_files_to_case=index.lost_files_to_case,
        num_damaged_parts=len(index.faults),
        num_repeated_shards=len(index.shard_digests) - len(set(index.shard_digests)),
        unlabelled_shard=dataset.unlabelled_shard,
        num_outside_ratings=dataset.num_outside_ratings,
    )
