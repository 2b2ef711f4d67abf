"""A config or flag may name a public class by the module that it once lay in."""

import json
import re
from pathlib import Path

import pytest
import torch
import yaml

from batchwell import transforms
from batchwell.cli import main
from batchwell.saving.upgrades import shorten_import_paths
from tests.release import cases
from tests.support.commands import RUN, checkpoint, refusal, results

pytestmark = pytest.mark.usefixtures("mnist")

OLD_PATHS = {
    "batchwell.models.VAE": "batchwell.models.vae.VAE",
    "batchwell.datamodules.BinarizedMNISTDataModule": "batchwell.datamodules.mnist.BinarizedMNISTDataModule",
    "batchwell.transforms.Binarize": "batchwell.transforms.old.Binarize",
}
JOB = """
model: {class_path: batchwell.models.VAE, init_args: {k: 3, test_samples: 5, hidden_sizes: [4]}}
data:
  class_path: batchwell.datamodules.BinarizedMNISTDataModule
  init_args:
    {data_dir: data, download: false, val_size: 4, train_transforms: [{class_path: batchwell.transforms.Binarize}]}
trainer: {max_epochs: 1, accelerator: cpu}
"""
FIT = ["fit", "--config=job.yaml", f"--trainer.default_root_dir={RUN}"]


def with_old_paths(text):
    for public, old in OLD_PATHS.items():
        text = text.replace(public, old)
    return text


def saved_paths():
    return set(re.findall(r"batchwell\.[\w.]+", (RUN / "config.yaml").read_text()))


@pytest.mark.parametrize("has_own_file", [False, True])
def test_a_users_config_with_old_paths_trains_and_is_saved_with_public_ones(has_own_file):
    settings = yaml.safe_load(with_old_paths(JOB))
    if has_own_file:
        Path("model.yaml").write_text(yaml.safe_dump(settings["model"]))
        settings["model"] = "model.yaml"
    Path("job.yaml").write_text(yaml.safe_dump(settings))
    main(["prepare", "--config=job.yaml"])
    main(FIT)
    assert saved_paths() == OLD_PATHS.keys()


def test_flags_take_old_paths():
    Path("job.yaml").write_text(JOB)
    step = "{class_path: batchwell.transforms.old.Binarize}"
    main([*FIT, "--model", "batchwell.models.vae.VAE", f"--data.train_transforms=[{step}]"])
    assert saved_paths() == OLD_PATHS.keys()


def test_the_files_that_flags_name_take_old_paths():
    Path("job.yaml").write_text(JOB)
    old = yaml.safe_load(with_old_paths(JOB))
    for section in ("model", "data"):
        Path(f"{section}.yaml").write_text(yaml.safe_dump(old[section]))
    Path("trainer.yaml").write_text("callbacks: [batchwell.callbacks.errors.ErrorWriter]")
    main([*FIT, "--model=model.yaml", "--data", "data.yaml", "--trainer=trainer.yaml"])
    assert saved_paths() == {*OLD_PATHS, "batchwell.callbacks.ErrorWriter"}


@pytest.mark.parametrize("trust", [[], ["--trust"]])
def test_a_saved_run_with_old_paths_scores_and_resumes(trust, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    Path("job.yaml").write_text(JOB)
    main([*FIT, "--model.k=2"])
    scores = results()["metrics"]
    for path in (RUN / "config.yaml", RUN / ".sources.json"):
        path.write_text(with_old_paths(path.read_text()))
    main(["validate", f"--config={RUN}", *trust])
    assert results()["metrics"] == scores
    main([*FIT, "--ckpt_path=last", "--trainer.max_epochs=2"])
    assert (checkpoint()["epoch"], checkpoint()["hyper_parameters"]["k"]) == (1, 2)  # a new path is no edit
    assert saved_paths() == OLD_PATHS.keys()


def test_an_old_path_lets_nothing_else_into_an_untrusted_run(capsys):
    Path("job.yaml").write_text(JOB)
    main(FIT)
    config = RUN / "config.yaml"
    config.write_text(config.read_text().replace("transforms.Binarize", "datamodules.old.CacheEntry"))
    assert "add --trust" in refusal(capsys, "test")


def test_a_class_of_a_family_takes_its_old_path(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["prepare", "--data=batchwell.datamodules.fuel_speech.FuelSpeechDataModule", "--print_config"])
    assert "class_path: batchwell.datamodules.FuelSpeechDataModule" in capsys.readouterr().out


def test_only_whole_paths_of_public_names_change():
    public = {"Pad": "batchwell.transforms.Pad", "step": "batchwell.transforms.step"}
    others = ["batchwell.transforms.pad.Private", "mine.batchwell.pad.Pad", "data/batchwell.pad.Pad", transforms.Pad, 3]
    settings = {
        "transforms": ["batchwell.transforms.old.step", {"class_path": "batchwell.transforms.pad.Pad"}, *others]
    }
    expected = {"transforms": [public["step"], {"class_path": public["Pad"]}, *others]}
    assert shorten_import_paths(settings, public) == expected


def test_no_released_checkpoint_names_a_module():
    for name in cases.RUNS:
        saved = torch.load(cases.stored_run(name) / "checkpoints" / "last.ckpt", weights_only=True)
        assert not re.search(r"batchwell\.\w+\.", json.dumps(saved, default=lambda _: None, skipkeys=True)), name
