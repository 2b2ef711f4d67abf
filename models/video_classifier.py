"""The reference model for YouTube-8M."""

from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.lr_scheduler import MultiStepLR, StepLR

from batchwell.arguments import one_of
from batchwell.batch import Batch, Ragged
from batchwell.models.base import ReferenceModel, Spec
from batchwell.models.metrics.youtube8m import YouTube8MMetrics, best_classes
from batchwell.models.video_networks import (
    MODALITIES,
    attention_cluster_network,
    attention_lstm_network,
    mean_network,
    nextvlad_network,
)
from batchwell.quantization import BIAS, MINIMUM, SCALE

Encoder = Literal["lstm", "attention_cluster", "nextvlad", "logistic", "moe"]


class VideoClassifier(ReferenceModel):
    """Multi-label video classification with one of five published networks, scored by GAP@20, Hit@1, PERR and mAP.

    It takes frames as floats or bytes, padded or `Ragged`. The logistic and mixture-of-experts baselines also take
    video-level data. The sizes default to the published ones, and an encoder ignores those of the others.

    Args:
        encoder: The network: the attention LSTM, AttentionCluster, NeXtVLAD, or a baseline on the mean features.
        embedding_size: The width of the LSTM's input.
        lstm_size: The width of the LSTM's state, in each direction.
        hidden_sizes: The two layers after pooling: 8192 and 4096 for the LSTM, 1024 and 4096 for AttentionCluster.
            For NeXtVLAD they are the hidden layer and its gate, 2048 and 256.
        num_clusters: For each modality: 32 in AttentionCluster, 128 in NeXtVLAD.
        expansion: How many times NeXtVLAD widens a frame.
        num_groups: How many groups NeXtVLAD cuts the widened frame into.
        num_experts: The experts for each class in the mixture.
        dropout: The dropout of the three frame-level networks.
        eigen_file: The PCA eigenvalues as a `.npy` file, to undo the whitening of rgb as NeXtVLAD does. They are
            saved in the checkpoint, so only a new model needs the file.
        optimizer: Adam, or centred RMSProp.
        learning_rate: The rate at the start.
        lr_decay: What the rate is multiplied by at each decay.
        decay_every_steps: Decay after every so many optimizer steps.
        decay_at_epochs: Decay after these numbers of epochs.
        weight_decay: The L2 penalty on all weight matrices, beside a loss that is the mean over videos.
        classifier_weight_decay: The same for the last layer alone, in its place.
        top_k: How many classes a video counts for GAP and mAP, and gets in predictions.
        spec: The data's description, for use without a datamodule.
    """

    monitor = ("val/gap", "max")
    scored_fields = ("labels",)
    scoring_options = ("top_k",)
    scoring_members = ("_log_scores",)
    rgb_scale: Tensor

    def __init__(
        self,
        encoder: Encoder = "logistic",
        *,
        embedding_size: int = 512,
        lstm_size: int = 1024,
        hidden_sizes: tuple[int, int] | None = None,
        num_clusters: int | None = None,
        expansion: int = 2,
        num_groups: int = 8,
        num_experts: int = 2,
        dropout: float = 0.5,
        eigen_file: str | None = None,
        optimizer: Literal["adam", "rmsprop"] = "adam",
        learning_rate: float = 1e-3,
        lr_decay: float = 0.1,
        decay_every_steps: int | None = None,
        decay_at_epochs: list[int] | None = None,
        weight_decay: float = 0.0,
        classifier_weight_decay: float | None = None,
        top_k: int = 20,
        spec: Spec | None = None,
    ) -> None:
        super().__init__()
        eigen_file = None if eigen_file is None else str(eigen_file)  # a Path would make the checkpoint unloadable
        self.save_hyperparameters(ignore="spec")
        self._check_options()
        self._eigenvalues_missing = False
        self.use_spec(spec)

    def needs(self, spec: Spec) -> dict[str, Any]:
        rgb, audio = self.field(spec, "rgb")["shape"], self.field(spec, "audio")["shape"]
        if len(rgb) < 2 and self.hparams["encoder"] not in ("logistic", "moe"):
            raise ValueError(
                f"The {self.hparams['encoder']} encoder needs frames, but the data is video-level. "
                "Use frame-level shards, or the logistic or moe encoder."
            )
        # Data for prediction has no labels to take the width from.
        num_classes = spec.get("num_classes") or self.field(spec, "labels")["shape"][-1]
        return {"rgb width": rgb[-1], "audio width": audio[-1], "num_classes": num_classes}

    def build(self, spec: Spec) -> None:
        *widths, num_classes = self.needs(spec).values()
        options = self.hparams
        make, names = _NETWORKS[options["encoder"]]
        self.network = make(widths, num_classes, **{name: options[name] for name in names if options[name] is not None})
        self.metrics = nn.ModuleDict(
            {name: YouTube8MMetrics(num_classes, options["top_k"]) for name in ("val", "test")}
        )
        if options["eigen_file"]:
            # Lightning builds a model before it loads a checkpoint, so a missing file is an error only at first use.
            file = Path(options["eigen_file"]).expanduser()
            self._eigenvalues_missing = not file.exists()
            scale = torch.ones(widths[0]) if self._eigenvalues_missing else _unwhitening_scale(file, widths[0])
            self.register_buffer("rgb_scale", scale)

    @property
    def protocol(self) -> dict[str, Any]:
        return {"encoder": self.hparams["encoder"], "top_k": self.hparams["top_k"]}

    def forward(self, batch: Batch) -> Tensor:
        """The logits, `[B, num_classes]`."""
        self.require_spec()
        if self._eigenvalues_missing:
            raise FileNotFoundError(
                f"There is no eigen_file {self.hparams['eigen_file']}. Correct it, or leave it out."
            )
        lengths = {f"{name}_lengths": batch.get(f"{name}_lengths") for name in MODALITIES}
        logits: Tensor = self.network({name: self._features(batch, name) for name in MODALITIES} | lengths)
        return logits

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        labels = batch["labels"]
        loss = functional.binary_cross_entropy_with_logits(self(batch), labels, reduction="sum") / len(labels)
        self.log_training_loss(loss, len(labels))
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.metrics["val"].update(self._probabilities(batch), batch["labels"])  # type: ignore[operator]

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.metrics["test"].update(self._probabilities(batch), batch["labels"])  # type: ignore[operator]

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def predict_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        """Each video's `top_k` `classes`, best first, with their `scores` and, given a vocabulary, their `names`."""
        scores = self._probabilities(batch)
        classes = best_classes(scores, self.hparams["top_k"])
        columns: dict[str, Any] = {"classes": classes, "scores": scores.gather(1, classes)}
        if names := self._class_names():
            columns["names"] = [[names[number] for number in row] for row in classes.tolist()]
        return columns

    def configure_optimizers(self) -> OptimizerLRScheduler:
        options = self.hparams
        last_decay = options["classifier_weight_decay"]
        groups: dict[float, list[Tensor]] = {}
        for name, weights in self.network.named_parameters():
            decay = last_decay if last_decay is not None and name.startswith("classifier") else options["weight_decay"]
            groups.setdefault(decay if weights.ndim > 1 else 0.0, []).append(weights)
        optimizer = _OPTIMIZERS[options["optimizer"]](
            [{"params": weights, "weight_decay": decay} for decay, weights in groups.items()], options["learning_rate"]
        )
        schedules: list[Any] = []
        if steps := options["decay_every_steps"]:
            schedules.append({"scheduler": StepLR(optimizer, steps, options["lr_decay"]), "interval": "step"})
        if epochs := options["decay_at_epochs"]:
            schedules.append({"scheduler": MultiStepLR(optimizer, epochs, options["lr_decay"]), "interval": "epoch"})
        return [optimizer], schedules

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._eigenvalues_missing = False

    def _features(self, batch: Batch, name: str) -> Tensor | Ragged:
        def prepare(values: Tensor) -> Tensor:
            if values.dtype == torch.uint8:
                values = values.float().mul_(SCALE).add_(BIAS)
            if name == "rgb" and self.hparams["eigen_file"]:
                values = (values - (BIAS - MINIMUM)) * self.rgb_scale
            return values.to(self.dtype)

        field = batch[name]
        return field.map(prepare) if isinstance(field, Ragged) else prepare(field)

    def _probabilities(self, batch: Batch) -> Tensor:
        probabilities: Tensor = self(batch).float().sigmoid()  # in half precision, most would tie
        return probabilities

    def _class_names(self) -> list[str] | None:
        return getattr(self._datamodule(), "class_names", None) or self.require_spec().get("class_names")

    def _log_scores(self, split: str) -> None:
        metrics = self.metrics[split]
        assert isinstance(metrics, YouTube8MMetrics)
        for name, value in metrics.compute().items():
            # Every rank has the same value already; "max" keeps it exact, where a mean might round.
            self.log(f"{split}/{name}", value, prog_bar=name == "gap", sync_dist=True, reduce_fx="max")
        metrics.reset()

    def _check_options(self) -> None:
        options = self.hparams
        one_of("encoder", options["encoder"], get_args(Encoder))
        one_of("optimizer", options["optimizer"], _OPTIMIZERS)
        for name in {"top_k", "decay_every_steps", *_NETWORKS[options["encoder"]][1]} - {"dropout"}:
            if options[name] is not None and np.min(options[name]) < 1:
                raise ValueError(f"{name} is {options[name]}; it must be at least 1.")


_OPTIMIZERS: dict[str, Any] = {
    "adam": torch.optim.Adam,
    "rmsprop": partial(torch.optim.RMSprop, alpha=0.95, eps=1e-5, centered=True),
}

# Each encoder's network, and the options that it takes.
_NETWORKS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "lstm": (attention_lstm_network, ("embedding_size", "lstm_size", "hidden_sizes", "dropout")),
    "attention_cluster": (attention_cluster_network, ("num_clusters", "hidden_sizes", "dropout")),
    "nextvlad": (nextvlad_network, ("num_clusters", "expansion", "num_groups", "hidden_sizes", "dropout")),
    "logistic": (mean_network, ()),
    "moe": (mean_network, ("num_experts",)),
}


def _unwhitening_scale(path: Path, width: int) -> Tensor:
    try:
        eigenvalues = np.load(path, mmap_mode="r").reshape(-1)[:width].astype(np.float32)
    except (ValueError, EOFError, AttributeError) as error:
        raise ValueError(
            f"The eigen_file {path} is no .npy array of numbers. Use YouTube-8M's eigenvals.npy."
        ) from error
    if len(eigenvalues) < width or not (eigenvalues >= 0).all():
        raise ValueError(f"The eigen_file {path} must start with {width} eigenvalues, none negative.")
    return torch.from_numpy(np.sqrt(np.array(eigenvalues)) + 1e-4)
