"""From a checkpoint and a recording to its symbols."""

import pickle
from collections.abc import Sequence
from pathlib import Path

import torch

from batchwell.batch import Ragged
from batchwell.datamodules.speech.audio import read_audio
from batchwell.datamodules.speech.front_end import FrontEnd, repeat_steps
from batchwell.datamodules.speech.signal_cache import normalized_alone
from batchwell.models.acoustic import AcousticModel
from batchwell.models.frame_classifier import FrameClassifier
from batchwell.models.speech_ctc import SpeechCTC
from batchwell.transforms.compose import Compose, Transform
from batchwell.transforms.features import Normalize
from batchwell.transforms.noise import Noise
from batchwell.transforms.pad import Pad

_MODELS: dict[str, type[AcousticModel]] = {"SpeechCTC": SpeechCTC, "FrameClassifier": FrameClassifier}


def transcribe(
    checkpoint: str | Path | AcousticModel,
    audio: str | Path,
    *,
    transforms: Sequence[Transform] | None = None,
    device_transforms: Sequence[Transform] | None = None,
) -> list[str]:
    """Returns the phones, characters or words of a recording. The checkpoint holds all the options that it needs.

    Args:
        checkpoint: A checkpoint of `SpeechCTC` or `FrameClassifier` or, for many recordings, the loaded model.
        audio: A WAV, FLAC or SPHERE file, at any rate, mono or stereo.
        transforms: The run's `transforms`, needed only if some of its steps were not batchwell's own.
        device_transforms: The run's `device_transforms`, likewise.
    """
    model = checkpoint if isinstance(checkpoint, AcousticModel) else _load(Path(checkpoint).expanduser())
    spec, path = model.require_spec(), Path(audio).expanduser()
    options = {name: value for name, value in spec.get("feature_options", {}).items() if name != "normalize"}
    if "sample_rate" not in options:
        raise ValueError("This model was trained on precomputed features, whose recipe is unknown. It takes no audio.")
    if transforms is None and device_transforms is None:
        transforms = repeat_steps(spec["feature_steps"])
    normalization = [Normalize(**spec["statistics"])] if spec["statistics"] else []
    steps = Compose([*normalization, *(transforms or ()), Pad(), *(device_transforms or ())])

    front_end = FrontEnd(**options)
    samples = read_audio(path, front_end.sample_rate)
    features = front_end(samples, path)
    if spec["feature_options"]["normalize"] == "speaker":
        features = normalized_alone(features)
    field, sound = ("waveform", samples.clip(-1, 1)) if front_end.gives_waveform else ("features", features)
    index = torch.zeros(1, dtype=torch.int64)
    batch = steps({field: Ragged.from_list([sound]).to(model.device), "index": index, "id": [path.name]}, Noise(index))
    was_training = model.training
    try:
        with torch.no_grad():
            return model.spell(model.decode(model.eval()(batch)))[0]
    finally:
        model.train(was_training)


def _load(path: Path) -> AcousticModel:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError, KeyError) as error:
        raise ValueError(
            f"{path} is damaged or is no checkpoint. The checkpoint comes first, then the audio."
        ) from error
    name = saved.get("batchwell", {}).get("model") if isinstance(saved, dict) else None
    if name not in _MODELS:
        raise ValueError(
            f"{path} holds {f'a {name}' if name else 'no batchwell model'}, not a {' or '.join(_MODELS)}. "
            "For a subclass of those, load it yourself and pass the model."
        )
    # Not load_from_checkpoint, which would read the file again and import whatever instantiator it names.
    options = {key: value for key, value in saved["hyper_parameters"].items() if not key.startswith("_")}
    with torch.random.fork_rng(devices=[]):
        model = _MODELS[name](**options)
        model.on_load_checkpoint(saved)
    model.load_state_dict(saved["state_dict"])
    return model
