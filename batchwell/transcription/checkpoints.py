"""Loading a speech model from its checkpoint alone."""

import pickle
from pathlib import Path
from typing import Any

import torch

from batchwell.models.speech.acoustic import AcousticModel
from batchwell.models.speech.ctc import SpeechCTC
from batchwell.models.speech.frame_classifier import FrameClassifier

_MODELS: dict[str, type[AcousticModel]] = {"SpeechCTC": SpeechCTC, "FrameClassifier": FrameClassifier}


def load_model(path: Path, model: AcousticModel | None = None) -> AcousticModel:
    """Loads a checkpoint into `model`, or into a new one of its kind. Nothing that it names is imported."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError, KeyError) as error:
        raise ValueError(
            f"{path} is damaged or is no checkpoint. The checkpoint comes first, then the audio."
        ) from error
    with torch.random.fork_rng(devices=[]):
        model = _new_model(path, saved) if model is None else model
        model.on_load_checkpoint(saved)
    model.load_state_dict(saved["state_dict"])
    return model


def _new_model(path: Path, saved: Any) -> AcousticModel:
    name = saved.get("batchwell", {}).get("model") if isinstance(saved, dict) else None
    if name not in _MODELS:
        raise ValueError(
            f"{path} holds {f'a {name}' if name else 'no batchwell model'}, not a {' or '.join(_MODELS)}. "
            "For a subclass of those, load it yourself and pass the model."
        )
    # Not load_from_checkpoint, which would read the file again and import whatever instantiator it names.
    return _MODELS[name](**{key: value for key, value in saved["hyper_parameters"].items() if not key.startswith("_")})
