"""The protocol of a score: what produced it, and each reason why it is not a published benchmark's."""

import math
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from batchwell.datamodules.base import BaseDataModule
from batchwell.datamodules.options import Split
from batchwell.models.base import ReferenceModel
from batchwell.saving.plain import without_numpy
from batchwell.saving.redaction import redact
from batchwell.scores.published import BENCHMARKS, IN_TRAINING, overridden_members, setting_departures
from batchwell.scores.results import UNCERTAINTIES
from batchwell.training.record import record_of, steps_of, trained_keys, unknown_options
from batchwell.transforms.compose import describe_step
from batchwell.transforms.effects import step_departures

_PACKAGES = ("batchwell", "lightning", "numpy", "torch", "torchmetrics")
_TRAINING_OPTIONS = ("train_subset", "train_transforms", "sampling", "shuffle_window")
_SCORING_HOOKS = {
    *("protocol", "on_before_batch_transfer", "on_after_batch_transfer", "transfer_batch_to_device"),
    *(
        "on_validation_batch_start",
        "on_test_batch_start",
        "validation_step",
        "on_validation_epoch_end",
        "test_step",
        "on_test_epoch_end",
    ),
}


def score_protocol(trainer: Trainer, split: Split, scores: Mapping[str, float]) -> dict[str, Any]:
    """The protocol of the scores that a Trainer has just taken on a split."""
    loaders = trainer.test_dataloaders if split == "test" else trainer.val_dataloaders
    return model_protocol(
        trainer.lightning_module,
        getattr(trainer, "datamodule", None),
        split,
        scores,
        checkpoint=None if trainer.state.fn == "fit" else trainer.ckpt_path,
        device=trainer.strategy.root_device,
        precision=trainer.precision,
        loaders=loaders,
        loop_departures=[*_limits(trainer, loaders, split), *_foreign_hooks(trainer, split)],
    )


def model_protocol(
    model: LightningModule,
    datamodule: object,
    split: Split,
    scores: Mapping[str, float],
    *,
    checkpoint: str | Path | None,
    device: torch.device,
    precision: str,
    loaders: object = None,
    loop_departures: Sequence[str] = (),
) -> dict[str, Any]:
    """The protocol of a model's scores, whichever loop took them. Without `loaders`, it used the datamodule's."""
    stages = record_of(model)["stages"]
    data, departures = _data(datamodule, loaders, model, split)
    rules = dict(getattr(model, "protocol", {}))
    departures += [*rules.pop("departures", ()), *loop_departures]
    last = stages[-1] if stages else {}
    protocol = _data_as_trained(data, last.get("data", {}), split) | _rules_as_trained(rules, last, model)
    tuned_on = protocol.get("decoder", {}).get("tuned_on") or {}
    if split == "test" and protocol.get("split_digest") in tuned_on.get("splits", ()):
        departures.append("The decoder was tuned on the examples that are scored.")
    departures += _metric_departures(protocol, model, split, scores)
    measured = {name: value for name, value in scores.items() if not name.endswith(UNCERTAINTIES)}
    departures += [f"{name} is {value}." for name, value in measured.items() if not math.isfinite(value)]
    departures += [IN_TRAINING + each for each in _training_departures(stages, protocol) if each not in departures]
    if not departures and protocol.get("dataset") not in BENCHMARKS:
        departures.append("This is not a published benchmark.")

    if checkpoint:
        protocol["checkpoint"] = Path(checkpoint).name
    protocol |= {
        "training_steps": steps_of(model),
        "training": [{name: value for name, value in stage.items() if name != "departures"} for stage in stages],
        "model": type(model).__name__,
        "parameters": sum(weights.numel() for weights in model.parameters()),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "precision": precision,
        "versions": {package: str(import_module(package).__version__) for package in _PACKAGES},
        "scores": list(scores),
    }
    protocol |= {"departures": list(dict.fromkeys(departures)), "benchmark": not departures}
    return dict(redact(without_numpy(protocol)))


def is_cut_short(loaders: Any, num_taken: Sequence[float]) -> bool:
    """Whether a Trainer took fewer batches than its loaders hold. The first rank, which has the most, can tell."""
    loaders = loaders if isinstance(loaders, list | tuple) else [loaders]
    return any(hasattr(each, "__len__") and count < len(each) for each, count in zip(loaders, num_taken, strict=False))


def _data(
    datamodule: object, loaders: object, model: LightningModule, split: Split
) -> tuple[dict[str, Any], list[str]]:
    if not isinstance(datamodule, BaseDataModule):
        return {}, ["The data does not come from a batchwell datamodule."]
    spec = datamodule.spec
    protocol = {name: value for name, value in spec["protocol"].items() if name not in ("departures", "benchmark")}
    if split not in datamodule.datasets:
        return protocol, [*spec["protocol"]["departures"], f"There is no {split} split."]
    if loaders and not datamodule.is_loader_of(split, loaders):  # a Trainer keeps an earlier call's datamodule
        return protocol, [f"The batches do not come from the datamodule's {split} split."]
    dataset, steps = datamodule.dataset(split), [*datamodule.transforms, *datamodule.device_transforms]
    departures = [*spec["split_departures"][split], *step_departures(steps, getattr(model, "scored_fields", ()))]
    if (keys := trained_keys(model)) is not None and (count := datamodule.count_shared(split, keys)):
        size = len(dataset)
        departures.append(f"The model was trained on at least {count:,} of the {size:,} examples that are scored.")
    identity = datamodule.split_digest(split)
    facts = {"split_size": len(dataset), "split_digest": identity, "steps_in_scoring": list(map(describe_step, steps))}
    return protocol | facts, departures


def _limits(trainer: Any, loaders: object, split: Split) -> list[str]:
    if not is_cut_short(loaders, getattr(trainer, f"num_{split}_batches")):
        return []
    return [f"limit_{split}_batches={getattr(trainer, f'limit_{split}_batches')} leaves examples out."]


def _foreign_hooks(trainer: Any, split: Split) -> list[str]:
    hook = "on_test_batch_start" if split == "test" else "on_validation_batch_start"
    return [
        f"batchwell cannot tell whether {type(callback).__name__}.{hook} alters what is scored."
        for callback in trainer.callbacks
        if not getattr(callback, hook).__module__.startswith(("batchwell.", "lightning."))
    ]


def _data_as_trained(data: dict[str, Any], trained: Mapping[str, Any], split: Split) -> dict[str, Any]:
    """Replaces what the data's present options say about training by what the record says."""
    names = {*_TRAINING_OPTIONS, *(["val_size", "val_share"] if split == "test" else [])}
    present = {name: value for name, value in data.items() if name not in names}
    return present | {name: value for name, value in trained.items() if name in names}


def _rules_as_trained(rules: dict[str, Any], stage: Mapping[str, Any], model: LightningModule) -> dict[str, Any]:
    """Takes the model's options of training from the record alone, and leaves out what a subclass has made unknown."""
    if not isinstance(model, ReferenceModel):
        return rules
    recorded = stage.get("model_options", {})
    of_training = {*model.options_in_effect, *recorded} - {*model.scoring_options}
    left_out = of_training | unknown_options(model)
    present = {name: value for name, value in rules.items() if name not in left_out}
    return present | {name: recorded[name] for name in rules if name in of_training and name in recorded}


def _metric_departures(
    protocol: Mapping[str, Any], model: LightningModule, split: Split, scores: Mapping[str, float]
) -> list[str]:
    benchmark = BENCHMARKS.get(str(protocol.get("dataset")))
    if benchmark is None or "split_size" not in protocol:
        return []
    if (metric := f"{split}/{benchmark.metric}") not in scores:
        return [f"The benchmark's score, {metric}, was not taken."]
    if not (isinstance(model, ReferenceModel) and model.scoring_members) or (
        {*overridden_members(model)} & {*_SCORING_HOOKS, *model.scoring_members}
    ):
        return [f"batchwell cannot vouch for how {type(model).__name__} computes {metric}."]
    return setting_departures(protocol, split)


def _training_departures(stages: list[dict[str, Any]], protocol: Mapping[str, Any]) -> list[str]:
    if not stages:
        return ["No step is on record."]
    departures = [departure for stage in stages for departure in stage["departures"]]
    for data in (stage["data"] for stage in stages if "data" in stage and "dataset" in protocol):
        if any(data.get(name) != protocol.get(name) for name in ("dataset", "release")):
            departures.append(f"The data was {data.get('dataset')} {data.get('release', '')}".strip() + ".")
    return departures
