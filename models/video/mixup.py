"""Mixup (Zhang et al., 2018) for sequences of frames."""

from collections.abc import Sequence

import torch

from batchwell.batch.containers import Batch
from batchwell.batch.devices import move
from batchwell.models.modes import precise
from batchwell.models.video.inputs import dequantized, is_video_level, joined_frames


def mix_examples(batch: Batch, features: Sequence[str], concentration: float) -> Batch:
    """Mixes each example with at most half of the one before it, which is repeated or cut to its length."""
    if "rated" in batch:
        raise ValueError("mixup cannot mix segments, whose classes are rated in only some. Set it to 0.")
    labels, alpha = batch["labels"].float(), torch.tensor(concentration, dtype=torch.float32)
    shares = torch.distributions.Beta(alpha, alpha).sample([len(labels), 1])
    shares = move(shares.minimum(1 - shares), labels.device)
    mixed = {"labels": labels.lerp(labels.roll(1, 0), shares)}
    for name in features:
        frames, lengths = joined_frames(batch, [name])
        frames = precise(dequantized(frames))
        steps = torch.arange(frames.shape[1], device=frames.device) % lengths.roll(1)[:, None]
        others = frames.roll(1, 0).gather(1, steps[..., None].expand_as(frames))
        frames = frames.lerp(others, shares[..., None].to(frames.dtype))
        if is_video_level(batch[name]):
            mixed[name] = frames[:, 0]
        else:
            mixed |= {name: frames, f"{name}_lengths": lengths}
    return batch | mixed
