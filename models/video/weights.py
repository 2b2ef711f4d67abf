"""Weights of a video model that come from files: YouTube-8M's eigenvalues, and an earlier run's checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchwell.saving.upgrades import name_own_features
from batchwell.training.checkpoint_files import CheckpointFiles, read_checkpoint


def unwhitening_scale(path: Path, width: int) -> Tensor:
    """What each rgb feature is multiplied by to undo its whitening."""
    try:
        eigenvalues = np.load(path, mmap_mode="r").reshape(-1)[:width].astype(np.float32)
    except (ValueError, EOFError, AttributeError) as error:
        raise ValueError(
            f"The eigen_file {path} is no .npy array of numbers. Use YouTube-8M's eigenvals.npy."
        ) from error
    if len(eigenvalues) < width or not (eigenvalues >= 0).all():
        raise ValueError(f"The eigen_file {path} must start with {width} eigenvalues, none negative.")
    return torch.from_numpy(np.sqrt(np.array(eigenvalues)) + 1e-4)


def read_start_from(source: str) -> dict[str, Any]:
    """A video model's checkpoint, or the last one of a run's folder."""
    path, advice = Path(source).expanduser(), "Set start_from to a run's folder or a checkpoint."
    path = CheckpointFiles(path).last if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint {path}. {advice}")
    saved: dict[str, Any] = read_checkpoint(path, advice)
    try:
        saved["batchwell"]["spec"]["num_classes"]
    except (IndexError, KeyError, TypeError) as error:
        raise ValueError(f"start_from={source!r} is no checkpoint of a VideoClassifier.") from error
    name_own_features(saved)
    return saved


def class_ids(spec: Mapping[str, Any]) -> list[int]:
    """The dataset's number for each of a model's outputs."""
    return list(spec.get("class_ids") or range(spec.get("num_classes") or spec["fields"]["labels"]["shape"][-1]))


def weights_for_classes(checkpoint: Mapping[str, Any], wanted: list[int]) -> dict[str, Tensor]:
    """A checkpoint's weights, with its classifier cut down to some of its classes."""
    places = {number: place for place, number in enumerate(class_ids(checkpoint["batchwell"]["spec"]))}
    if missing := [number for number in wanted if number not in places]:
        raise ValueError(f"The model of start_from was not trained on class {missing[0]}, which the data has.")
    rows = [places[number] for number in wanted]
    return {
        # A mixture's layers have one block of all classes for each expert.
        name: values.unflatten(0, (-1, len(places)))[:, rows].flatten(0, 1)
        if name.startswith("network.classifier.")
        else values
        for name, values in checkpoint["state_dict"].items()
    }
