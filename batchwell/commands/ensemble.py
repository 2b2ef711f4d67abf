"""The command `ensemble`."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities import move_data_to_device
from tqdm.auto import tqdm

from batchwell.cli import COMMANDS
from batchwell.commands.trained import ModelCLI, move_model, parse_run_arguments
from batchwell.datamodules.base import BaseDataModule
from batchwell.datamodules.options import Split
from batchwell.models.video.classifier import VideoClassifier
from batchwell.models.video.weights import class_ids
from batchwell.runs.protocol import model_protocol
from batchwell.runs.run import RunFolder
from batchwell.runs.settings import evaluation_configs
from batchwell.saving.whole_files import write_whole

_OF_ONE_MODEL = ("parameters", "training", "training_steps")


class _Member(NamedTuple):
    name: str
    model: VideoClassifier
    data: BaseDataModule
    checkpoint: str | Path


def main(command: str, args: Sequence[str]) -> None:
    """Scores each run and their mean probabilities, in one pass. Each run reads the data with its own options."""
    epilog = "Flags such as --data.data_dir override every run's config."
    parser = argparse.ArgumentParser(f"batchwell {command}", description=COMMANDS[command][1], epilog=epilog)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="The folders of two or more runs.")
    parser.add_argument("--split", choices=["val", "test"], default="test", help="By default test.")
    parser.add_argument("--ckpt_path", choices=["last", "best"], default="last", help="By default last.")
    parser.add_argument("--device", help="Such as cpu or cuda:1; by default a GPU if there is one.")
    parser.add_argument("--output", type=Path, help="Also save the scores and their protocol as JSON.")
    options, flags = parse_run_arguments(parser, args)
    if len({run.expanduser().resolve() for run in options.runs}) < max(len(options.runs), 2):
        raise ValueError("ensemble takes two or more runs, each once.")
    members = [_load(run, options, flags) for run in options.runs]
    scores = _scores(members, options.split)
    protocol = _protocol(members, options.split, scores)

    width = max(map(len, scores)) + 2
    print(f"{'':<{width}}" + "".join(f"{metric:>22}" for metric in scores["average"]))
    for name, values in scores.items():
        print(f"{name:<{width}}" + "".join(f"{value:>22.4f}" for value in values.values()))
    for departure in protocol["departures"]:
        runs = [name for name, each in protocol["members"].items() if departure in each["departures"]]
        print(f"Not comparable with published scores ({', '.join(runs)}): {departure}")
    if options.output:
        saved = {"metrics": scores.pop("average"), "protocol": {**protocol, "average_of": scores}}
        with write_whole(options.output.expanduser()) as path:
            path.write_text(json.dumps(saved, indent=2, ensure_ascii=False), encoding="utf-8")


def _load(run: Path, options: argparse.Namespace, flags: Sequence[str]) -> _Member:
    if not (folder := RunFolder(run)).is_run():
        raise FileNotFoundError(f"{run} is no run's folder.")
    cli = ModelCLI("ensemble", evaluation_configs(folder, [], flags), flags)
    model, data = cli.model, cli.datamodule
    if not isinstance(model, VideoClassifier) or not isinstance(data, BaseDataModule):
        raise TypeError(f"ensemble needs runs of a VideoClassifier, but {run} holds a {type(model).__name__}.")
    path = folder.checkpoint_to_evaluate(options.ckpt_path)
    checkpoint = torch.load(path, "cpu", weights_only=True)
    model.on_load_checkpoint(checkpoint)
    model.load_state_dict(checkpoint["state_dict"])
    move_model(model.eval(), options.device)
    data.prepare_split(options.split)
    data.setup("test" if options.split == "test" else "validate")
    if model.needs(data.spec) != model.needs(model.require_spec()):
        raise ValueError(f"The model of {run} was not trained on data of this kind. Use its own data options.")
    return _Member(str(folder.path.absolute() if run.name == "average" else run), model, data, path)


@torch.inference_mode()
def _scores(members: Sequence[_Member], split: Split) -> dict[str, dict[str, float]]:
    def identity(member: _Member) -> tuple[Any, ...]:
        return member.data.split_sizes[split], class_ids(member.data.spec), member.data.spec.get("task")

    first = members[0]
    if other := next((member for member in members if identity(member) != identity(first)), None):
        raise ValueError(
            f"{first.name} and {other.name} have other examples or classes in their {split} splits. "
            "Give them the same with flags such as --data.test_files."
        )
    batch_size = min(
        each.data.eval_batch_size or each.data.batch_size or each.data.default_batch_size for each in members
    )
    for member in members:
        member.data.eval_batch_size = batch_size
    names = [*(member.name for member in members), "average"]
    metrics = [first.model.new_metrics(first.data.spec).to(first.model.device) for _ in names]
    loaders = [member.data.loader(split) for member in members]
    for on_host in tqdm(zip(*loaders, strict=True), "Scoring", len(loaders[0]), unit="batch", delay=1, leave=False):
        if any(batch["id"] != on_host[0]["id"] for batch in on_host):
            raise ValueError(f"The runs have other examples in their {split} splits, or in another order.")
        batches = move_data_to_device(on_host, first.model.device)
        probabilities = [member.model.probabilities(batch) for member, batch in zip(members, batches, strict=True)]
        for metric, values in zip(metrics, [*probabilities, torch.stack(probabilities).mean(0)], strict=True):
            first.model.update_scores(metric, values, batches[0])
    return {
        name: {f"{split}/{score}": float(value) for score, value in metric.compute().items()}
        for name, metric in zip(names, metrics, strict=True)
    }


def _protocol(members: Sequence[_Member], split: Split, scores: dict[str, dict[str, float]]) -> dict[str, Any]:
    """What the members' protocols have in common, with the departures of each and the protocols themselves."""
    protocols = {
        name: model_protocol(
            model, data, split, scores[name], checkpoint=checkpoint, device=model.device, precision="32-true"
        )
        for name, model, data, checkpoint in members
    }
    first, *others = protocols.values()
    shared = {name: value for name, value in first.items() if all(each.get(name) == value for each in others)}
    departures = list(dict.fromkeys(each for protocol in protocols.values() for each in protocol["departures"]))
    of_average = {name: value for name, value in shared.items() if name not in _OF_ONE_MODEL}
    return of_average | {"departures": departures, "benchmark": not departures, "members": protocols}
