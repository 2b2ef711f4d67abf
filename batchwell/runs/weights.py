"""Putting a checkpoint's weights into a model, without a Trainer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule

from batchwell.training.checkpoint_files import read_checkpoint

Model = TypeVar("Model", bound=LightningModule)


def load_weights(model: LightningModule, checkpoint: dict[str, Any]) -> None:
    """Builds the model's layers and fills them. The caller's random numbers stay as they were."""
    with torch.random.fork_rng(devices=[]):
        model.on_load_checkpoint(checkpoint)
    model.load_state_dict(checkpoint["state_dict"])


def model_from_checkpoint(path: Path, kinds: Sequence[type[Model]], advice: str) -> Model:
    """A model of one of these kinds, from a checkpoint without its run. Nothing that the file names is imported."""
    checkpoint = read_checkpoint(path, advice)
    name = checkpoint.get("batchwell", {}).get("model") if isinstance(checkpoint, dict) else None
    by_name = {kind.__name__: kind for kind in kinds}
    if name not in by_name:
        found = f"a {name}" if name else "no batchwell model"
        raise ValueError(
            f"{path} holds {found}, not a {' or '.join(by_name)}. "
            "For a subclass of those, load it yourself and pass the model."
        )
    # Not load_from_checkpoint, which would read the file again and import whatever instantiator it names.
    options = {key: value for key, value in checkpoint["hyper_parameters"].items() if not key.startswith("_")}
    with torch.random.fork_rng(devices=[]):
        model = by_name[name](**options)
    load_weights(model, checkpoint)
    return model
