"""The facts about a score that every family shares, in plain values. The defaults are those of a faultless run."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class TransformFacts:
    """A transform, and the fields that it may change, which are None if batchwell does not know it."""

    description: str
    changed_fields: Collection[str] | None


@dataclass(frozen=True)
class DataModuleFacts:
    """A datamodule that is set up.

    Attributes:
        name: The name of its class.
        splits: Its open splits, each with the departures that `describe` gives for that split alone.
        stated: The departures that `describe` gives for all splits.
        overrides: The members that a user's subclass replaces.
        altered_splits: The splits whose dataset has changed since `setup`.
        transforms: The steps that run in scoring.
        scored_fields: The fields that its benchmark's scores are taken against.
    """

    name: str
    splits: Mapping[str, Sequence[str]]
    stated: Sequence[str] = ()
    overrides: Collection[str] = ()
    altered_splits: Collection[str] = ()
    transforms: Sequence[TransformFacts] = ()
    scored_fields: Collection[str] = ()


@dataclass(frozen=True)
class StageFacts:
    """A stretch of training under the same settings.

    Attributes:
        source: A datamodule's training split; any other loader; a checkpoint that is older than the record of
            training; or weights that came without a checkpoint.
        stated: The departures that the datamodule's `spec` lists.
        split_size: The examples of the training split.
        num_examples: Those of them that the loader gives.
        epoch_size: The batches of an epoch.
        num_batches: Those of them that the Trainer takes.
    """

    source: Literal["datamodule", "other loader", "old checkpoint", "bare weights"] = "datamodule"
    stated: Sequence[str] = ()
    split_size: int = 0
    num_examples: int = 0
    epoch_size: int = 0
    num_batches: int = 0


@dataclass(frozen=True)
class SplitFacts:
    """The examples that are scored.

    Attributes:
        source: A datamodule's split; a datamodule that has no such split; another loader beside a datamodule; or
            anything that is no batchwell datamodule.
        stated: The departures that the datamodule's `spec` lists.
        size: The number of examples.
        num_trained_on: How many of them the model is known to have been trained on.
        transforms: The steps that run in scoring.
    """

    source: Literal["datamodule", "missing split", "other loader", "other data"] = "datamodule"
    stated: Sequence[str] = ()
    size: int = 0
    num_trained_on: int = 0
    transforms: Sequence[TransformFacts] = ()


@dataclass(frozen=True)
class ModelFacts:
    """The model that is scored.

    Attributes:
        name: The name of its class.
        stated: The departures that its `protocol` gives.
        scored_fields: The fields that its scores are taken against.
        scoring_members: The methods that compute its scores. There are none unless batchwell wrote them.
        overrides: The members that a user's subclass replaces.
        pretrained: The name of each pretrained part, with what it was trained on if that is stated.
    """

    name: str
    stated: Sequence[str] = ()
    scored_fields: Collection[str] = ()
    scoring_members: Collection[str] = ()
    overrides: Collection[str] = ()
    pretrained: Sequence[tuple[str, str | None]] = ()


@dataclass(frozen=True)
class LoopFacts:
    """The loop that took the scores.

    Attributes:
        batch_limit: The Trainer's limit on batches, if it left any out.
        foreign_hooks: Each hook of a user's callback that gets a batch before it is scored, as `Class.hook`.
    """

    batch_limit: float | None = None
    foreign_hooks: Sequence[str] = ()


@dataclass(frozen=True)
class Facts:
    """All that decides whether some scores are a published benchmark's.

    Attributes:
        split: `val` or `test`.
        scores: The scores by name, such as `test/nll`.
        settings: What the data and the model say in their protocols, such as the `dataset` and `top_k`.
        model: The model.
        stages: Its record of training. Each stage has its `departures` and, if that is known, its `data`.
        data: The examples.
        loop: The loop.
    """

    split: str
    scores: Mapping[str, float]
    settings: Mapping[str, Any]
    model: ModelFacts
    stages: Sequence[Mapping[str, Any]]
    data: SplitFacts = field(default_factory=SplitFacts)
    loop: LoopFacts = field(default_factory=LoopFacts)
