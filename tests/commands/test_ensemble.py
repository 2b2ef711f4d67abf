"""An ensemble has every departure that `test` gives its members."""

import json
from pathlib import Path

import pytest
import torch

from batchwell.cli import main
from batchwell.datamodules import AudioSetDataModule
from batchwell.models import VideoClassifier
from tests.support.commands import results
from tests.support.helpers import QUIET, quiet_trainer, ready
from tests.support.shards import write_audioset

pytestmark = pytest.mark.usefixtures("mnist")

CHECKPOINT = "b/checkpoints/last.ckpt"


@pytest.fixture(autouse=True)
def published_audioset(monkeypatch):
    write_audioset(Path("clips"))
    monkeypatch.setattr("batchwell.scores.facts.video.AudioSetFacts.published_sizes", lambda self, split: [24])


def fit(run, *flags):
    data = ["--data=AudioSetDataModule", "--data.data_dir=clips", "--data.val_share=0"]
    model = [] if any(flag.startswith("--model=") for flag in flags) else ["--model=VideoClassifier"]
    main(["fit", *model, *data, *flags, "--trainer.max_epochs=1", f"--trainer.default_root_dir={run}", *QUIET])


def averaged():
    main(["ensemble", "a", "b", "--output=both.json"])
    return json.loads(Path("both.json").read_text())


def test_members_that_are_the_benchmark_make_an_ensemble_that_is(capsys):
    fit("a")
    fit("b", "--model.encoder=moe")
    capsys.readouterr()
    saved = averaged()
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (header, [row[0] for row in rows]) == (list(saved["metrics"]), ["a", "b", "average"])
    assert rows[-1][1:] == [f"{score:.4f}" for score in saved["metrics"].values()]
    protocol = saved["protocol"]
    assert (protocol["benchmark"], protocol["departures"], protocol["dataset"]) == (True, [], "AudioSet")
    assert "encoder" not in protocol
    for run in "ab":
        main(["test", f"--config={run}"])
        assert protocol["members"][run] == results(run)["protocol"]


def on_the_test_files():
    fit("b", "--data.train_files=eval")


def in_a_plain_loop():
    fit("b")
    data = ready(AudioSetDataModule("clips", val_share=0))
    model = VideoClassifier(spec=data.spec)
    optimizer, (batch,) = torch.optim.Adam(model.parameters(), 0.1), data.test_dataloader()
    for _ in range(30):
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(batch), batch["labels"]).backward()
        optimizer.step()
    trainer = quiet_trainer()
    trainer.test(model, data, verbose=False)
    trainer.save_checkpoint(CHECKPOINT)


class Oracle(VideoClassifier):
    def update_scores(self, metrics, probabilities, batch):
        super().update_scores(metrics, batch["labels"], batch)


def with_its_own_scores():
    fit("b", f"--model={__name__}.Oracle")


def on_other_data():
    fit("b")
    saved = torch.load(CHECKPOINT)
    saved["batchwell_training"]["stages"][0]["data"]["dataset"] = "MyClips"
    torch.save(saved, CHECKPOINT)


@pytest.mark.parametrize(
    ("train", "reason"),
    [
        (on_the_test_files, "trained on at least 24 of the 24"),
        (in_a_plain_loop, "No step is on record"),
        (with_its_own_scores, "cannot vouch for how Oracle computes test/map"),
        (on_other_data, "The data was MyClips"),
    ],
)
def test_one_members_departure_is_the_ensembles(train, reason, capsys):
    fit("a")
    train()
    main(["test", "--config=b"])
    capsys.readouterr()
    saved = averaged()
    assert saved["protocol"]["benchmark"] is False
    assert saved["protocol"]["departures"] == results("b")["protocol"]["departures"]
    (line,) = (line for line in capsys.readouterr().out.splitlines() if reason in line)
    assert line.startswith("Not comparable with published scores (b): ")
