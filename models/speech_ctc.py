"""Phone recognition with connectionist temporal classification."""

import warnings

import torch
from torch import Tensor

from batchwell.batch import Batch, Ragged
from batchwell.frames import without_padding
from batchwell.models.acoustic import AcousticModel


class SpeechCTC(AcousticModel):
    """An LSTM or convolutional encoder, trained with CTC and decoded by the best path.

    The blank follows the last phone. It logs `per`, the phone error rate as a fraction, and `loss`, the mean over
    utterances of the negative log-likelihood in nats per phone.
    """

    monitor = ("val/per", "min")
    num_blanks = 1

    def losses(self, logits: Ragged, batch: Batch) -> Tensor:
        blank, labels = len(self.phones), without_padding(batch, "phonemes")
        targets, real = labels.to_padded()
        # A blank must part equal neighbours, so they need a frame more.
        needed = labels.lengths + ((targets[:, 1:] == targets[:, :-1]) & real[:, 1:]).sum(1)
        unknown = ((targets < 0) | (targets >= blank)).any(1)
        counts = torch.stack([logits.lengths, labels.lengths, needed, unknown]).cpu()  # CTC reads lengths on the host
        num_frames, num_labels, needed, unknown = counts
        if unknown.any():
            raise ValueError(f"phonemes must be from 0 to {blank - 1}. Remove AddBoundaries, or what else shifts them.")
        for row in (needed > num_frames).nonzero().flatten().tolist():
            warnings.warn(
                f"Utterance {batch['id'][row] if 'id' in batch else row} has {num_frames[row]} frames, but CTC needs "
                f"{needed[row]} for its labels, so it adds nothing to the loss. Subsample less, or check its text.",
                stacklevel=1,
            )
        log_probabilities = logits.map(lambda values: values.float().log_softmax(1)).to_padded()[0].transpose(0, 1)
        losses = torch.nn.functional.ctc_loss(
            log_probabilities, labels.values, num_frames, num_labels, blank, reduction="none", zero_infinity=True
        )
        return torch.div(losses, labels.lengths.clamp(min=1))
