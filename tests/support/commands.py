"""A tiny MNIST job for the command line, and ways to look at what it leaves."""

import json
from pathlib import Path

import pytest
import torch

from batchwell.cli import main

SMALL = ["--model.hidden_sizes=[8]", "--model.latent_sizes=[2]", "--model.test_samples=10", "--trainer.accelerator=cpu"]
# An epoch is two steps.
FIT = ["fit", "--config=mnist-iwae", "--data.data_dir=data", "--data.download=false", "--data.val_size=4", *SMALL]
RUN = Path("runs/mnist-iwae")


def results(run=RUN):
    return json.loads(Path(run, "results.json").read_text())


def checkpoint(name="last", run=RUN):
    return torch.load(Path(run, "checkpoints", f"{name}.ckpt"), weights_only=True)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "logs" not in path.parts}


def refusal(capsys, *args):
    capsys.readouterr()
    with pytest.raises(SystemExit) as caught:
        main(args)
    assert caught.value.code
    return capsys.readouterr().err.partition("batchwell: error: ")[2]
