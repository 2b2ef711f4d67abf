"""The start and end symbols of the Fuel pipelines' label sequences."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from batchwell.batch.containers import Batch, Ragged
from batchwell.batch.frames import Frames
from batchwell.batch.offsets import length_mask
from batchwell.transforms.alignment import FrameLabels, PadAlignment, one_hot
from batchwell.transforms.compose import BatchTransform
from batchwell.transforms.pad import IGNORED_LABEL


class AddBoundaries(BatchTransform):
    """Numbers the labels as the Fuel pipelines do: a start symbol 0, the phones from 1, an end symbol last.

    `alignment` and `frame_labels` follow: unlabelled frames at either end go to the start and end symbols.

    Args:
        num_phones: The size of the phone set. The end symbol is `num_phones + 1`.
        features: The field that gives the number of frames, if there is an alignment.
        labels: The labels.
    """

    def __init__(self, num_phones: int, *, features: str = "features", labels: str = "phonemes") -> None:
        self.num_phones, self.features, self.labels = num_phones, features, labels

    def __call__(self, batch: Batch) -> Batch:
        given = Frames(batch, self.labels)
        lengths = given.lengths
        labels = pad(given.padded() + 1, (1, 1)).scatter(1, lengths[:, None] + 1, self.num_phones + 1)
        bounded = _with_labels(batch, self.labels, labels, lengths + 2)
        if "alignment" not in batch:
            return _renumber_frames(bounded, 1, self.num_phones + 1)
        alignment = pad(PadAlignment(labels=self.labels)(batch)["alignment"], (1, 1))
        labelled = alignment.sum(2)
        real = length_mask(Frames(batch, self.features).lengths, alignment.shape[1])
        leading, trailing = labelled.cumsum(1) == 0, labelled.flip(1).cumsum(1).flip(1) == 0
        ends = torch.where(leading, 0, lengths[:, None] + 1).masked_fill(~(real & (leading | trailing)), IGNORED_LABEL)
        bounded["alignment"] = alignment + one_hot(ends, alignment.shape[2])
        return FrameLabels(features=self.features, labels=self.labels)(bounded) if "frame_labels" in batch else bounded


class StripBoundaries(BatchTransform):
    """Undoes `AddBoundaries`: drops each sequence's first and last label, and counts the phones from 0.

    Args:
        num_phones: The size of the phone set, without the start and end symbols.
        labels: The labels.
    """

    def __init__(self, num_phones: int, *, labels: str = "phonemes") -> None:
        self.num_phones, self.labels = num_phones, labels

    def __call__(self, batch: Batch) -> Batch:
        given = Frames(batch, self.labels)
        lengths, labels = given.lengths, given.padded()
        if (
            (lengths < 2).any()
            or labels[:, 0].any()
            or (labels.gather(1, lengths[:, None] - 1) <= self.num_phones).any()
        ):
            raise ValueError(f"Expected each of {self.labels!r} to start with 0 and end with {self.num_phones + 1}.")
        stripped = _with_labels(batch, self.labels, labels[:, 1:-1] - 1, lengths - 2)
        if "alignment" in batch:
            alignment = PadAlignment(labels=self.labels)(batch)["alignment"][:, :, 1:-1]
            stripped["alignment"] = alignment * length_mask(lengths - 2, alignment.shape[2])[:, None]
        return _renumber_frames(stripped, -1, self.num_phones)


def _with_labels(batch: Batch, name: str, labels: Tensor, lengths: Tensor) -> Batch:
    if isinstance(batch[name], Ragged):
        return {**batch, name: Ragged.from_padded(labels, lengths)}
    mask = length_mask(lengths, labels.shape[1])
    return {**batch, name: labels * mask, f"{name}_lengths": lengths, f"{name}_mask": mask}


def _renumber_frames(batch: Batch, shift: int, stop: int) -> Batch:
    if "frame_labels" not in batch:
        return batch
    frames = Frames(batch, "frame_labels")
    labels = frames.values + shift
    return frames.replace(labels.masked_fill((labels < 0) | (labels >= stop), IGNORED_LABEL), IGNORED_LABEL)
