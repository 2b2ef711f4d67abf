"""SLURM's requeue signal, under a stand-in: its variables, and an `scontrol` that does nothing."""

import os
import signal
from pathlib import Path

import pytest
from lightning.pytorch import Callback

from batchwell.cli import main
from tests.support.commands import FIT, RUN, checkpoint, refusal, results

pytestmark = pytest.mark.usefixtures("mnist")

JOB = [*FIT, "--data.batch_size=4", "--trainer.max_epochs=2", f"--trainer.callbacks+={__name__}.Cluster"]  # 14 steps


class Cluster(Callback):
    requeues, steps = False, []

    def on_train_batch_end(self, trainer, *args):
        self.steps.append(trainer.global_step)
        if self.requeues and trainer.global_step == 9:
            signal.raise_signal(signal.SIGUSR1)
        if self.requeues and trainer.global_step == 11:
            raise MemoryError  # the kill


@pytest.fixture(autouse=True)
def requeued_job(mnist, monkeypatch, tmp_path):
    Path("scontrol").write_text("#!/bin/sh\n")
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    for name, value in {"NTASKS": 1, "JOB_ID": 1, "JOB_NAME": "job", "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with monkeypatch.context() as patch:
        patch.setattr(Cluster, "requeues", True)
        with pytest.raises(MemoryError):
            main([*JOB, "--ckpt_path=last"])
    monkeypatch.setattr(Cluster, "steps", [])


def test_the_newest_checkpoint_wins():
    main(["test"])
    assert results()["protocol"]["training_steps"] == 9
    main([*JOB, "--ckpt_path=last"])
    assert Cluster.steps == [10, 11, 12, 13, 14]
    assert {path.name for path in (RUN / "checkpoints").iterdir()} == {"last.ckpt", "best.ckpt"}
    main(["test"])
    assert results()["protocol"]["training_steps"] == 14
    main([*JOB, "--trainer.default_root_dir=whole"])
    assert results()["metrics"]["val/nll"] == results("whole")["metrics"]["val/nll"]


def test_overwrite_starts_afresh(capsys):
    assert "checkpoints of an earlier run" in refusal(capsys, *JOB)
    main([*JOB, "--overwrite", "--trainer.max_epochs=1"])
    assert Cluster.steps == list(range(1, 8))
    assert not list(RUN.glob("*.ckpt"))


def test_going_back_sets_the_later_checkpoint_aside():
    main([*JOB, "--ckpt_path=best", "--trainer.max_steps=8"])
    assert [checkpoint(name)["global_step"] for name in ("last", "requeue.previous")] == [8, 9]
    assert not list(RUN.glob("*.ckpt"))
