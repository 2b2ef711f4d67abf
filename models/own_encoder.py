"""Running an encoder of the user's: `encoder(inputs, lengths)` gives `(outputs, lengths)`, all padded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from batchwell.batch.containers import Batch, Ragged
from batchwell.batch.frames import Frames
from batchwell.batch.offsets import expand_to_ndim
from batchwell.models.base import ReferenceModel
from batchwell.models.modes import eval_mode
from batchwell.models.speech.pretrained import PretrainedEncoder

_CONTRACT = "forward(inputs [B, T, ...], lengths [B]) must return (outputs [B, T', width], lengths [B])"
_TRIAL_FRAMES, _TRIAL_SAMPLES = 200, 32_000


def resolve_encoder(model: ReferenceModel, given: Any) -> nn.Module | None:
    """The module that a model's `encoder` argument stands for, or None for a built-in one's name.

    It also puts the argument among the model's saved hyperparameters, in plain values.
    """
    if isinstance(given, dict) and given.keys() == {"class"}:
        raise ValueError(
            f"This model has its own encoder, a {given['class']}, and loading a checkpoint imports nothing. Pass one, "
            "as in load_from_checkpoint(path, encoder=...), or use the run's config.yaml."
        )
    if isinstance(given, dict) and given.keys() == {"pretrained"}:
        given = PretrainedEncoder(**given["pretrained"])
    elif isinstance(given, type) and issubclass(given, nn.Module):
        given = given()
    saved = given
    if type(given) is PretrainedEncoder:
        saved = {"pretrained": given.options}
    elif isinstance(given, nn.Module):
        saved = {"class": f"{type(given).__module__}.{type(given).__qualname__}"}
    model.hparams["encoder"] = model._hparams_initial["encoder"] = saved
    return given if isinstance(given, nn.Module) else None


def output_size(encoder: nn.Module, frame_shape: Sequence[int], steps: int | None = None) -> int:
    """The width of an encoder's outputs, from a trial that also sizes its lazy layers. A waveform's shape is []."""
    like = next((each for each in encoder.parameters() if each.is_floating_point()), torch.zeros(()))
    steps = steps or (_TRIAL_FRAMES if frame_shape else _TRIAL_SAMPLES)
    ramp = torch.linspace(-1, 1, 2 * steps, dtype=like.dtype, device=like.device).view(2, steps)
    batch = {"x": expand_to_ndim(ramp, 2 + len(frame_shape)).expand(2, steps, *frame_shape).contiguous()}
    with torch.no_grad(), eval_mode(encoder):
        return encode(encoder, batch, "x").values.shape[1]


def encode(encoder: nn.Module, batch: Batch, field: str) -> Ragged:
    """The real frames of an encoder's outputs."""
    frames = Frames(batch, field)
    inputs = frames.padded()
    result = encoder(inputs, frames.lengths)
    outputs, lengths = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
    if not (isinstance(outputs, Tensor) and isinstance(lengths, Tensor)):
        raise TypeError(f"{type(encoder).__name__}.{_CONTRACT}, as two tensors.")
    if outputs.ndim != 3 or lengths.shape != inputs.shape[:1] or outputs.shape[0] != inputs.shape[0]:
        raise ValueError(
            f"{type(encoder).__name__}.{_CONTRACT}, but for inputs {list(inputs.shape)} it gave outputs "
            f"{list(outputs.shape)} and lengths {list(lengths.shape)}."
        )
    try:
        return Ragged.from_padded(outputs, lengths.long())
    except ValueError as error:
        raise ValueError(f"{type(encoder).__name__} must return the lengths of its outputs. {error}") from None
