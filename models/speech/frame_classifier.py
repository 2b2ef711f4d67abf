"""Framewise phone classification."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics.classification import MulticlassAccuracy

from batchwell.batch.containers import Batch, Ragged
from batchwell.batch.devices import move_with_copy, on_host
from batchwell.batch.frames import stretched, without_padding
from batchwell.batch.offsets import take_rows
from batchwell.models.base import Spec
from batchwell.models.speech.acoustic import AcousticModel


class FrameClassifier(AcousticModel):
    """An encoder that names the phone of each frame (Graves and Schmidhuber 2005).

    It logs `accuracy`, the share of labelled frames that get their phone, unfolded; `loss`, in nats per labelled
    frame; and `per`, the phone error rate of the frames' phones with runs merged.
    """

    monitor = ("val/accuracy", "max")
    scored_fields = ("phonemes", "text", "frame_labels")

    def needs(self, spec: Spec) -> dict[str, Any]:
        needs = super().needs(spec)
        if "frame_labels" not in spec["fields"] and spec.get("splits", {}).keys() != {"predict"}:
            raise ValueError(
                "FrameClassifier needs frame_labels. Set the data's alignments=True or, if it has no times, "
                "add the transforms UniformAlignment and FrameLabels."
            )
        return needs

    def build(self, spec: Spec) -> None:
        super().build(spec)
        self.accuracy = MulticlassAccuracy(len(self.phones), average="micro", validate_args=False)

    def losses(self, logits: Ragged, batch: Batch) -> Tensor:
        scores, labels = _labelled_frames(logits, batch)
        if (on_host(labels) >= len(self.phones)).any():
            raise ValueError(
                f"frame_labels must be below {len(self.phones)}. Remove AddBoundaries, or what else shifts them."
            )
        return torch.nn.functional.cross_entropy(scores.float(), labels, reduction="none")

    def score(self, logits: Ragged, batch: Batch, stage: str) -> dict[str, Any] | None:
        compared = super().score(logits, batch, stage)
        scores, labels = _labelled_frames(logits, batch)
        self.accuracy.update(scores.argmax(1), labels)
        self.log(f"{stage}/accuracy", self.accuracy, prog_bar=True, batch_size=logits.batch_size)
        return compared

    def predict_step(self, batch: Batch) -> dict[str, Any]:
        logits: Ragged = self(batch)
        frames = [path.tolist() for path in logits.map(lambda values: values.argmax(1)).to("cpu").to_list()]
        return {"phones": self.labels_to_symbols(self.decode(logits)), "frame_phones": self.labels_to_symbols(frames)}


def _labelled_frames(logits: Ragged, batch: Batch) -> tuple[Tensor, Tensor]:
    framewise = without_padding(batch, "frame_labels", like="features" if "features" in batch else None)
    labels = framewise.values
    if len(labels) != len(logits.values):  # the encoder has shortened time
        logits = stretched(logits, framewise.lengths)
    labelled = move_with_copy((on_host(labels) >= 0).nonzero().flatten(), labels.device)
    return take_rows(logits.values, labelled), take_rows(labels, labelled)
