"""What the speech models share: an encoder, a label score for each frame, and the error rates."""

import math
from abc import abstractmethod
from typing import Any, Literal

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torchmetrics import MeanMetric

from batchwell.arguments import one_of, whole_number
from batchwell.batch import Batch, Ragged, num_examples
from batchwell.frames import padded_size, without_padding
from batchwell.models.base import ReferenceModel, Spec
from batchwell.models.layers.speech_encoders import ConvSpeechEncoder, LSTMSpeechEncoder
from batchwell.models.metrics.error_rate import ErrorRate
from batchwell.models.metrics.phone_error_rate import PhoneErrorRate, Scoring
from batchwell.spelling import Units, join_symbols, split_symbols

# The default model handles these in 3.5 GB. A greater max_frames shows that the machine has room for more.
MAX_TRAINING_FRAMES, MAX_SCORING_FRAMES = 12_000, 60_000
_SPLITS_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class AcousticModel(ReferenceModel):
    """Scores the labels of each frame of `features`, padded or ragged.

    Args:
        encoder: A bidirectional LSTM, or convolutions on the layout that `ConvReshape` gives.
        hidden_size: The width of each LSTM direction, or of the dense layers after the convolutions.
        num_layers: The number of LSTM layers or of convolutions.
        channels: The feature maps of each convolution.
        dropout: The dropout between layers.
        learning_rate: AdamW's learning rate.
        weight_decay: AdamW's weight decay.
        schedule: Whether the rate stays, or falls along a cosine over the Trainer's `max_epochs`.
        scoring: The convention of the phone error rate: Kaldi's, SpeechBrain's or that of the quaternion CNN's code.
        spec: A datamodule's `spec`, to build the layers now; by default they are built from the Trainer's data.
    """

    num_blanks = 0  # the outputs that follow the phones
    scored_fields: tuple[str, ...] = ("phonemes", "text")
    scoring_options = ("scoring",)
    scoring_members = ("score", "references")

    def __init__(
        self,
        *,
        encoder: Literal["lstm", "conv"] = "lstm",
        hidden_size: int = 250,
        num_layers: int = 3,
        channels: int = 128,
        dropout: float = 0.2,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.01,
        schedule: Literal["constant", "cosine"] = "constant",
        scoring: Scoring = "kaldi",
        spec: Spec | None = None,
    ) -> None:
        super().__init__()
        one_of("encoder", encoder, ("lstm", "conv"))
        one_of("schedule", schedule, ("constant", "cosine"))
        for name, size in {"hidden_size": hidden_size, "num_layers": num_layers, "channels": channels}.items():
            whole_number(name, size)
        self.save_hyperparameters(ignore="spec")
        self._last_batch_had_loss = True
        self.use_spec(spec)

    @abstractmethod
    def losses(self, logits: Ragged, batch: Batch) -> Tensor:
        """The terms whose mean is the loss."""

    def needs(self, spec: Spec) -> dict[str, Any]:
        if "waveform" in spec["fields"] and "features" not in spec["fields"]:
            raise ValueError(
                f"{type(self).__name__} takes features, but the data gives a waveform. Set features='fbank', or add "
                "a transform that makes them, such as Fbank(field='waveform')."
            )
        shape = self.field(spec, "features")["shape"]
        self.field(spec, "phonemes")
        if "phones" not in spec:
            raise ValueError(f"{type(self).__name__} needs the symbols of a speech datamodule, as spec['phones'].")
        return {
            "frames of shape": shape[1:],
            "phones": spec["phones"],
            "units": spec.get("units", "symbols"),
            "scored phones": spec.get("scored_as"),
            "the transforms": [step for step in spec.get("feature_steps", ()) if step["options"]],
        }

    def build(self, spec: Spec) -> None:
        options, shape = self.hparams, self.needs(spec)["frames of shape"]
        if not shape or not all(isinstance(size, int) for size in shape):
            raise ValueError(f"{type(self).__name__} needs features [B, T, ...], batch first. Remove any Transpose.")
        if options["scoring"] == "qcnn" and spec.get("phone_set") in (48, 39):
            raise ValueError("scoring='qcnn' counts q, which folding drops. Train on data with phone_set=61.")
        sizes = (shape, options["hidden_size"], options["num_layers"])
        self.encoder = (
            ConvSpeechEncoder(*sizes, options["channels"], options["dropout"])
            if options["encoder"] == "conv"
            else LSTMSpeechEncoder(*sizes, options["dropout"])
        )
        self.phones: list[str] = spec["phones"]
        self.output = nn.Linear(self.encoder.output_size, len(self.phones) + self.num_blanks)
        self.error_rate = PhoneErrorRate(self.phones, spec.get("scored_as"), options["scoring"])
        self.mean_loss = MeanMetric()
        self.units: Units = spec.get("units", "symbols")
        if self.units != "symbols":
            self.word_error_rate, self.character_error_rate = ErrorRate(), ErrorRate()
        self.monitor = self._monitor()

    def setup(self, stage: str) -> None:
        super().setup(stage)
        data = getattr(self._datamodule(), "spec", {})
        for split in _SPLITS_OF_STAGE.get(stage, ()):
            limit = max(MAX_TRAINING_FRAMES if split == "train" else MAX_SCORING_FRAMES, data.get("max_frames") or 0)
            if (longest := data.get("longest_frames", {}).get(split, 0)) > limit:
                raise ValueError(
                    f"The {split} split has an utterance of {longest:,} frames, and {type(self).__name__} takes at "
                    f"most {limit:,} there, to bound its memory. Cut it into segments, leave it out with max_seconds "
                    "or, if the machine has the memory, raise max_frames to its length."
                )

    @property
    def protocol(self) -> dict[str, Any]:
        if self.units != "symbols":
            return {"decoding": "best path"}
        scored = {symbol for symbol in self.error_rate.scored_as if symbol}
        return {"scoring": self.hparams["scoring"], "scored_phones": len(scored), "decoding": "best path"}

    def forward(self, batch: Batch) -> Ragged:
        """The logits of each real frame, `[N, classes]`."""
        self.require_spec()
        encoded: Ragged = self.encoder(without_padding(batch, "features"), padded_size(batch, "features"))
        return encoded.map(self.output)

    def loss(self, batch: Batch) -> Tensor:
        """The training loss of a batch."""
        losses = self.losses(self(batch), batch)
        self._last_batch_had_loss = len(losses) > 0
        return losses.sum() / max(len(losses), 1)

    def decode(self, logits: Ragged) -> list[list[int]]:
        """The best label of each frame, with runs merged and blanks removed."""
        paths = logits.map(lambda values: values.argmax(1)).to("cpu").to_list()
        return [[label for label in path.unique_consecutive().tolist() if label < len(self.phones)] for path in paths]

    def spell(self, sequences: list[list[int]]) -> list[list[str]]:
        """The symbols of each sequence of labels."""
        return [[self.phones[label] for label in labels] for labels in sequences]

    def references(self, batch: Batch) -> list[list[Any]]:
        """Each utterance's labels. A symbol that has none stands among them as text."""
        labels = [each.tolist() for each in without_padding(batch, "phonemes").to("cpu").to_list()]
        numbers = {symbol: number for number, symbol in enumerate(self.phones)}
        for row, text in enumerate(batch.get("text", ())):
            if not numbers.keys() >= {*(symbols := split_symbols(text, self.units))}:
                labels[row] = [numbers.get(symbol, symbol) for symbol in symbols]
        return labels

    def score(self, logits: Ragged, batch: Batch, stage: str) -> None:
        """Adds a batch to the scores of `val` or `test`."""
        pair = self.decode(logits), self.references(batch)
        if self.units == "symbols":
            self.error_rate.update(*pair)
        else:
            self.word_error_rate.update(*map(self._tokens, pair))
            self.character_error_rate.update(*map(self._texts, pair))
        self.mean_loss.update(self.losses(logits, batch))
        for name, rate in self._rates().items():
            self.log(f"{stage}/{name}", rate, prog_bar=True, batch_size=logits.batch_size)
        self.log(f"{stage}/loss", self.mean_loss, batch_size=logits.batch_size)

    def training_step(self, batch: Batch) -> Tensor:
        loss = self.loss(batch)
        if self._last_batch_had_loss:
            self.log_training_loss(loss, num_examples(batch["features"]))
        return loss

    def validation_step(self, batch: Batch) -> None:
        self.score(self(batch), batch, "val")

    def test_step(self, batch: Batch) -> dict[str, Any]:
        """Also returns the words or phones that were compared, for `ErrorWriter`."""
        self.score(logits := self(batch), batch, "test")
        return {"hypothesis": self._tokens(self.decode(logits)), "reference": self._tokens(self.references(batch))}

    def on_validation_epoch_end(self) -> None:
        self._log_intervals("val")

    def on_test_epoch_end(self) -> None:
        self._log_intervals("test")

    def predict_step(self, batch: Batch) -> dict[str, Any]:
        labels = self.decode(self(batch))
        return {"phones": self.spell(labels)} if self.units == "symbols" else {"text": self._texts(labels)}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        options = self.hparams
        optimizer = torch.optim.AdamW(self.parameters(), options["learning_rate"], weight_decay=options["weight_decay"])
        if options["schedule"] == "constant":
            return optimizer
        epochs = self.trainer.max_epochs
        if epochs is None or epochs < 0:
            raise ValueError("schedule='cosine' needs the Trainer's max_epochs. Set that, or use schedule='constant'.")
        cosine = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda epoch: (1 + math.cos(math.pi * epoch / max(epochs, 1))) / 2
        )
        return [optimizer], [cosine]

    def _monitor(self) -> tuple[str, Literal["min", "max"]]:
        name, mode = self.monitor
        return f"val/{next(iter(self._rates()))}" if name in ("val/per", "val/wer") else name, mode

    def _rates(self) -> dict[str, ErrorRate]:
        if self.units == "symbols":
            return {"per": self.error_rate}
        return {"wer": self.word_error_rate, "cer": self.character_error_rate}

    def _texts(self, sequences: list[list[Any]]) -> list[str]:
        spelled = ([each if isinstance(each, str) else self.phones[each] for each in labels] for labels in sequences)
        return [join_symbols(symbols, self.units) for symbols in spelled]

    def _tokens(self, sequences: list[list[Any]]) -> list[list[str]]:
        if self.units == "symbols":
            return [self.error_rate.tokens(labels) for labels in sequences]
        return [text.split() for text in self._texts(sequences)]

    def _log_intervals(self, stage: str) -> None:
        logger = None if stage == "test" else False  # they would crowd the learning curves
        for name, rate in self._rates().items():
            if rate.update_called:
                bounds = dict(zip((f"{stage}/{name}_ci_low", f"{stage}/{name}_ci_high"), rate.interval(), strict=True))
                self.log_dict(bounds, logger=logger, sync_dist=True, reduce_fx="max")  # equal on all ranks
