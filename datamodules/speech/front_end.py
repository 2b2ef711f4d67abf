"""The way from samples to a model's input, in plain values, so that a checkpoint can repeat it on new audio."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from batchwell.arguments import whole_number
from batchwell.transforms.alignment import FrameLabels, PadAlignment, UniformAlignment
from batchwell.transforms.compose import Transform, step_name
from batchwell.transforms.fbank import Fbank
from batchwell.transforms.features import ConvReshape, Deltas, Normalize, Subsample, WindowFeatures
from batchwell.transforms.layout import SortByLength
from batchwell.transforms.pad import Pad

# Each of these keeps exactly its constructor's arguments as attributes, in plain values.
_REPEATABLE = {step.__name__: step for step in (ConvReshape, Deltas, Normalize, Subsample, WindowFeatures)}
_STEPS_THAT_KEEP_FEATURES = (FrameLabels, Pad, PadAlignment, SortByLength, UniformAlignment)


class FrontEnd:
    """Filterbanks every 10 ms and, optionally, their deltas and delta-deltas.

    Attributes:
        options: The constructor's arguments.
    """

    def __init__(self, *, sample_rate: int, num_bins: int, energy: bool, deltas: bool) -> None:
        sample_rate, num_bins = whole_number("sample_rate", sample_rate), whole_number("num_bins", num_bins)
        self.options = {"sample_rate": sample_rate, "num_bins": num_bins, "energy": energy, "deltas": deltas}
        self.fbank = Fbank(num_bins, energy=energy, sample_rate=sample_rate)
        self.deltas = Deltas() if deltas else None

    def __call__(self, samples: NDArray[np.float32], source: object) -> NDArray[np.float32]:
        """The features `[T, D]` of mono samples, which `source` names in messages."""
        features = self.fbank.compute(torch.from_numpy(samples))
        if not len(features):
            raise ValueError(
                f"{source} has {len(samples)} samples, fewer than the {self.fbank.frame_size} of one frame. "
                "Remove or replace it."
            )
        if not features.sum().isfinite():
            raise ValueError(f"{source} has samples that are NaN or far outside [-1, 1]. Export the recording again.")
        return (self.deltas({"features": features[None]})["features"][0] if self.deltas else features).numpy()

    def frame_centers(self, num_frames: int) -> NDArray[np.int64]:
        """The sample at the middle of each frame."""
        return np.arange(num_frames) * self.fbank.hop_size + self.fbank.frame_size // 2


def record_steps(steps: Sequence[Transform]) -> list[dict[str, Any]]:
    """The name of each step that may change the features, and its options if `repeat_steps` can make it again."""
    return [
        {
            "name": step_name(step),
            "options": dict(vars(step)) if type(step) in _REPEATABLE.values() else None,
        }
        for step in steps
        if type(step) not in _STEPS_THAT_KEEP_FEATURES and getattr(step, "field", "features") == "features"
    ]


def repeat_steps(records: Sequence[dict[str, Any]]) -> list[Transform]:
    """Makes the recorded steps again."""
    if foreign := [record["name"] for record in records if record["options"] is None]:
        raise ValueError(
            f"This model was trained behind {', '.join(foreign)}, which a checkpoint cannot hold. "
            "Pass the run's transforms and device_transforms again."
        )
    return [_REPEATABLE[record["name"]](**record["options"]) for record in records]
