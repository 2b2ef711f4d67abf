"""The command line as a scheduler runs it: killed, terminated, and started on several nodes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from batchwell.cli import main
from tests.support.image_files import write_mnist
from tests.support.ranks import loopback_environment

SIGNALLER = """
import os
from lightning.pytorch import Callback

class Signaller(Callback):
    def on_train_batch_end(self, trainer, *args):
        step, _, number = os.environ.get("SIGNAL_AT", "").partition(":")
        if step == str(trainer.global_step) and str(trainer.global_rank) in os.environ.get("SIGNAL_RANKS", "0"):
            (os.killpg if os.environ.get("SIGNAL_GROUP") else os.kill)(os.getpid(), int(number))
"""


@pytest.fixture
def config(tmp_path):
    """A job of 3 epochs of 7 steps, with a callback in the user's folder that sends a signal on request."""
    write_mnist(tmp_path / "data")
    Path("signaller.py").write_text(SIGNALLER)
    model = {"hidden_sizes": [8], "latent_sizes": [2], "test_samples": 20}
    data = {"data_dir": "data", "val_size": 3, "batch_size": 4, "download": False}
    job = {
        "model": {"class_path": "VAE", "init_args": model},
        "data": {"class_path": "BinarizedMNISTDataModule", "init_args": data},
        "trainer": {"max_epochs": 3, "accelerator": "cpu"},
        "checkpoint_every_n_steps": 2,
    }
    Path("job.yaml").write_text(yaml.safe_dump(job))
    return ["--config", "job.yaml"]


def start(*args, launcher=(), **environment):
    environment = {**os.environ, **loopback_environment(), **environment}
    command = [sys.executable, *launcher, "-m", "batchwell", *args]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=environment, start_new_session=True, **pipes)


def finish(process, status=0):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def last_checkpoint(run="runs/job"):
    return torch.load(f"{run}/checkpoints/last.ckpt", weights_only=True)


def assert_equals_an_uninterrupted_run(config):
    main(["fit", *config, "--trainer.default_root_dir", "whole"])
    assert last_checkpoint()["global_step"] == 21
    torch.testing.assert_close(last_checkpoint()["state_dict"], last_checkpoint("whole")["state_dict"], rtol=0, atol=0)


@pytest.mark.matrix
def test_one_command_carries_on_after_three_kills_and_a_sigterm(config):
    command = ["fit", *config, "--ckpt_path", "last", "--trainer.callbacks", "signaller.Signaller"]
    for step, saved in ((5, 4), (8, 7), (15, 14)):
        finish(start(*command, SIGNAL_AT=f"{step}:{signal.SIGKILL:d}"), status=-signal.SIGKILL)
        assert last_checkpoint()["global_step"] == saved
    output = finish(start(*command, SIGNAL_AT=f"17:{signal.SIGTERM:d}"), status=128 + signal.SIGTERM)
    assert "Traceback" not in output
    assert last_checkpoint()["global_step"] == 17
    finish(start(*command))
    assert_equals_an_uninterrupted_run(config)


@pytest.mark.matrix
def test_sigterm_on_any_rank_saves_and_stops_all(config):
    config = [*config, "--trainer.devices=2", "--data.num_workers=1"]  # 3 epochs of 4 steps
    command = ["fit", *config, "--ckpt_path=last", "--trainer.callbacks+=signaller.Signaller"]
    # The last reaches every process of the job, as a scheduler's does.
    for step, target in ((3, {"SIGNAL_RANKS": "1"}), (4, {"SIGNAL_RANKS": "0"}), (7, {"SIGNAL_GROUP": "1"})):
        output = finish(start(*command, SIGNAL_AT=f"{step}:{signal.SIGTERM:d}", **target), status=128 + signal.SIGTERM)
        assert "Traceback" not in output
        assert last_checkpoint()["global_step"] == step
    finish(start(*command))
    finish(start("fit", *config, "--trainer.default_root_dir=whole"))
    torch.testing.assert_close(last_checkpoint()["state_dict"], last_checkpoint("whole")["state_dict"], rtol=0, atol=0)


@pytest.mark.matrix
def test_lightnings_own_launcher_runs_every_command(config):
    for command in ("fit", "test", "predict"):
        finish(start(command, *config, "--trainer.devices", "2"))
    files = [Path("runs/job", name) for name in ("results.json", "predictions.jsonl")]
    together = [file.read_text() for file in files]
    for command in ("test", "predict"):
        main([command, *config, "--trainer.devices", "1"])
    assert json.loads(together[0])["metrics"] == pytest.approx(json.loads(files[0].read_text())["metrics"], rel=1e-6)
    nlls = [[json.loads(line)["nll"] for line in text.splitlines()] for text in (together[1], files[1].read_text())]
    np.testing.assert_allclose(*nlls, rtol=1e-5)


@pytest.mark.matrix
def test_two_nodes_under_torchrun_each_with_its_own_cache(config, tmp_path):
    def on_two_nodes(*args):
        port = loopback_environment()["MASTER_PORT"]
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        nodes = [
            start(
                *args,
                launcher=[*torchrun, f"--node-rank={node}"],
                BATCHWELL_CACHE=f"cache-{node}",
            )
            for node in range(2)
        ]
        for node in nodes:
            finish(node)

    on_two_nodes("fit", *config)
    assert last_checkpoint()["global_step"] == 12  # 27 examples make 4 steps an epoch on each of two ranks
    assert all(list(tmp_path.glob(f"cache-{node}/images/*/manifest.json")) for node in range(2))
    on_two_nodes("test", *config)
    together = json.loads(Path("runs/job/results.json").read_text())["metrics"]
    main(["test", *config])
    assert json.loads(Path("runs/job/results.json").read_text())["metrics"] == pytest.approx(together, rel=1e-6)
