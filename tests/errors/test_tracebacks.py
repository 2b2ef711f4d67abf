"""On the command line, a refusal is one message and a bug in the user's own code keeps its traceback."""

import json
import sys
import traceback
from pathlib import Path

import pytest

from batchwell.cli import main
from tests.support.helpers import QUIET

MODULE = """
from typing import Unpack
import numpy as np
from batchwell.datamodules import BinarizedArrayDataModule, LoaderOptions
from batchwell.models import VAE
from batchwell.transforms import RandomTransform

def bug(place):
    if place == PLACE:
        STATEMENT

bug("import")

class Images(BinarizedArrayDataModule):
    def __init__(self, **loader: Unpack[LoaderOptions]):
        bug("constructor")
        super().__init__(np.zeros((8, 4)), **loader)

    def prepare_split(self, split):
        bug("prepare")

    def draw(self, batch, figure):
        bug("draw")

class Step(RandomTransform):
    def __init__(self):
        bug("step's constructor")

    def __call__(self, batch, noise):
        from torch.utils.data import get_worker_info
        bug("worker" if get_worker_info() else "transform")
        return batch

class Model(VAE):
    def training_step(self, batch, batch_idx):
        bug("model")
        return super().training_step(batch, batch_idx)

def takes_nothing():
    pass
"""
FIT = [
    "fit",
    "--model=mine.Model",
    "--data=mine.Images",
    "--data.transforms+=mine.Step",
    "--trainer.max_epochs=1",
    *QUIET,
]


@pytest.fixture
def write(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda place, bug="": Path("mine.py").write_text(
        MODULE.replace("PLACE", repr(place)).replace("STATEMENT", bug or "pass")
    )
    sys.modules.pop("mine", None)


@pytest.mark.parametrize("bug", ["int('x')", "len(1)", "open('absent')", "import absent", "np.ones(2) + np.ones(3)"])
@pytest.mark.parametrize(
    "place", ["import", "constructor", "step's constructor", "prepare", "transform", "worker", "model", "draw"]
)
def test_a_bug_keeps_its_traceback(write, place, bug):
    write(place, bug)
    with pytest.raises(Exception) as caught:  # noqa: PT011 (whatever type the frameworks wrap it in)
        main(
            ["inspect", "--data=mine.Images"]
            if place == "draw"
            else [*FIT, f"--data.num_workers={int(place == 'worker')}"]
        )
    assert f'mine.py", line 10, in bug\n    {bug}' in "".join(traceback.format_exception(caught.value))


def test_a_transform_with_the_wrong_signature_keeps_its_traceback(write):
    write(None)
    with pytest.raises(TypeError, match="takes 0 positional arguments"):
        main([*FIT, "--data.transforms+=mine.takes_nothing"])


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--data.batch_size=0", "batch_size must be a whole number of at least 1, but got 0. (Called from"),
        ("--model.learning_rate=-1", "Invalid learning rate"),
        ("--trainer.precision=7", "precision"),
        ("--trainer.default_root_dir=mine.py/run", "mine.py"),
        ("--data=absent.Images", "No module named 'absent'"),
    ],
)
def test_a_mistake_beside_the_users_code_is_still_one_message(write, capsys, flag, message):
    write(None)
    with pytest.raises(SystemExit):
        main([*FIT, flag])
    assert message in capsys.readouterr().err.partition("batchwell: error: ")[2]


@pytest.mark.parametrize("step", ["InputsAndTargets", "mine.renamed"])
def test_inspect_reports_whatever_the_last_transform_makes(write, capsys, step):
    Path("mine.py").write_text("def renamed(batch): return {'x': batch['image']}")
    main(["inspect", "--config=mnist-sample", f"--data.device_transforms+={step}", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["splits"]["train"]["examples"] == 4300
    assert bool(report["picture"]) == (step == "InputsAndTargets")
