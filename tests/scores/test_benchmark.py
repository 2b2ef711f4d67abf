"""The facts of real runs reach the rules, whose own cases are in test_departures.py."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from torch.utils.data import DataLoader

from batchwell import transforms as T
from batchwell.callbacks import ResultsWriter
from batchwell.cli import main
from batchwell.datamodules import (
    BinarizedArrayDataModule,
    BinarizedMNISTDataModule,
    SlotDataModule,
    SpeechDataModule,
    TIMITDataModule,
    YouTube8MDataModule,
)
from batchwell.models import VAE, SequenceClassifier, SpeechCTC, VideoClassifier
from batchwell.scores.facts.speech import TIMIT_REFERENCE_PHONES, TimitFacts
from batchwell.training import record
from tests.release import cases
from tests.support.commands import FIT, RUN, checkpoint, results
from tests.support.helpers import QUIET, quiet_trainer, ready, write_json_lines
from tests.support.image_files import write_mnist

pytestmark = pytest.mark.usefixtures("published")


def vae(kind=VAE, **options):
    return kind(**{"hidden_sizes": [4], "latent_sizes": [2], **options})


def mnist(kind=BinarizedMNISTDataModule, **options):
    return kind(**{"data_dir": "data", "val_size": 4, "download": False, "batch_size": 5, **options})


def trainer(**options):
    return quiet_trainer(**{"callbacks": [ResultsWriter()], "max_epochs": 1, "num_sanity_val_steps": 0, **options})


def scored(model, datamodule, **options):
    """The protocol of the test scores after an epoch."""
    job = trainer(**options)
    job.fit(model, datamodule)
    job.test(model, datamodule, verbose=False)
    return results(".")["protocol"]


def assert_departs(protocol, *reasons):
    assert protocol["benchmark"] is False
    assert len(protocol["departures"]) == len(reasons), protocol["departures"]
    for departure, reason in zip(protocol["departures"], reasons, strict=True):
        assert reason in departure


def blank(batch):
    return {**batch, "image": torch.zeros_like(batch["image"])}


@pytest.mark.parametrize(
    ("model", "data", "options"),
    [
        ({}, {}, {"limit_test_batches": 9, "limit_train_batches": 9, "limit_val_batches": 0}),
        ({"objective": "elbo", "k": 1}, {"val_size": 0, "train_transforms": [blank]}, {"max_steps": 1}),
    ],
)
def test_the_published_protocol_is_the_benchmark(model, data, options):
    protocol = scored(vae(**model), mnist(**data), **options)
    assert (protocol["benchmark"], protocol["departures"]) == (True, [])
    assert protocol.get("train_transforms") == (["blank"] if "train_transforms" in data else None)
    assert "limit_val_batches" not in Path("results.json").read_text()


@pytest.mark.parametrize(
    ("model", "data", "options", "reasons"),
    [
        (
            {"test_samples": 1},
            {"transforms": [blank], "train_subset": 10, "eval_batch_size": 5},
            {"limit_test_batches": 1},
            [
                "cannot tell whether the transform blank",
                "limit_test_batches=1 leaves examples out",
                "test_importance_samples is 1, and the benchmark's is 5000",
                "In training: train_subset keeps 10 of the 26 examples",
            ],
        ),
        (
            {},
            {"device_transforms": [T.Compose([blank])], "binarization": "threshold", "eval_batch_size": 5},
            {"limit_train_batches": 2, "limit_test_batches": 0.5},
            [
                "The binarization is 'threshold'",
                "cannot tell whether the transform blank",
                "limit_test_batches=0.5 leaves examples out",
                "In training: limit_train_batches keeps 2 of an epoch's 6",
            ],
        ),
        (
            {},
            {"transforms": [T.PerExample(torch.zeros_like)], "val_size": 20},
            {},
            ["may alter what is scored", "In training: val_size=20 holds out"],
        ),
    ],
)
def test_each_option_that_departs_is_named(model, data, options, reasons):
    assert_departs(scored(vae(**model), mnist(**data), **options), *reasons)


def test_other_files_are_not_the_benchmark():
    write_mnist(Path("other"), train=31)
    protocol = scored(vae(), mnist(data_dir="other"))
    assert protocol["benchmark"] is False
    assert "train-images" in protocol["departures"][0]


def test_validation_has_conditions_of_its_own():
    trainer().fit(vae(), mnist())
    assert_departs(results(".")["protocol"], "val_importance_samples")
    trainer().fit(vae(val_samples=5000), mnist())
    assert results(".")["protocol"]["benchmark"] is True


def test_a_score_that_is_not_finite_is_not_the_benchmark():
    model = vae()
    trainer().fit(model, mnist())
    for weights in model.parameters():
        weights.data.fill_(torch.nan)
    trainer().test(model, mnist(), verbose=False)
    assert results(".")["metrics"]["test/nll"] is None
    assert_departs(results(".")["protocol"], "test/nll is nan")


class Described(BinarizedMNISTDataModule):
    def describe(self):
        return {**super().describe(), "protocol": {"dataset": "MNIST", "departures": [], "benchmark": True}}


class Swapped(BinarizedMNISTDataModule):
    def test_dataloader(self):
        return self.val_dataloader()


class Extended(BinarizedMNISTDataModule):
    def greeting(self):
        return "hello"


class OwnScore(VAE):
    def log_likelihood(self, *args, **options):
        return super().log_likelihood(*args, **options) / 2


class OwnOptimizer(VAE):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)


def test_a_subclass_is_vouched_for_only_while_it_leaves_data_and_scoring_alone():
    assert scored(vae(OwnOptimizer), mnist(Extended))["benchmark"] is True
    assert_departs(scored(vae(), mnist(Described)), "Described, which has its own describe")
    assert_departs(scored(vae(), mnist(Swapped)), "do not come from", "Swapped, which has its own test_dataloader")
    assert_departs(scored(vae(OwnScore), mnist()), "how OwnScore computes test/nll")


class Confessing(VAE):
    @property
    def protocol(self):
        return {**super().protocol, "departures": ["It has seen the answers."]}


def test_a_model_may_state_departures_of_its_own():
    assert_departs(scored(vae(Confessing), mnist()), "It has seen the answers.", "how Confessing computes")


class Constant(LightningModule):
    def test_step(self, batch):
        self.log("test/nll", 80.0, batch_size=1)


def test_what_is_unknown_is_a_departure():
    trainer().test(Constant(), mnist(), verbose=False)
    assert_departs(results(".")["protocol"], "how Constant computes", "No step is on record")
    trainer().test(Constant(), DataLoader(range(4)), verbose=False)
    assert_departs(results(".")["protocol"], "does not come from a batchwell datamodule", "No step is on record")

    trained, copy = vae(), vae()
    trainer().fit(trained, mnist())
    trainer().fit(copy, mnist())
    copy.load_state_dict(trained.state_dict())
    trainer().test(copy, mnist(), verbose=False)
    assert_departs(results(".")["protocol"], "loaded without a record")


def test_a_split_that_is_changed_after_setup_is_not_the_benchmark():
    model, datamodule = vae(), ready(mnist())
    trainer().fit(model, datamodule)
    datamodule.datasets["test"] = datamodule.test_dataset.select([0, 1, 2])
    trainer().test(model, datamodule, verbose=False)
    assert_departs(results(".")["protocol"], "The test dataset was changed")


def test_a_trainers_earlier_datamodule_does_not_vouch_for_other_loaders():
    job, model, datamodule = trainer(), vae(), mnist()
    job.fit(model, datamodule)
    datamodule.setup()
    job.test(model, datamodule.val_dataloader(), verbose=False)
    assert_departs(results(".")["protocol"], "do not come from the datamodule's test split")
    job.fit_loop.max_epochs = 3
    job.fit(model, datamodule.loader("val"), datamodule.loader("val"))
    job.test(model, datamodule, verbose=False)
    assert_departs(results(".")["protocol"], "In training: The data is not known")


class Meddler(Callback):
    def on_fit_start(self, trainer, model):
        model.load_state_dict(model.state_dict())

    def on_test_batch_start(self, trainer, model, batch, *args):
        batch["image"].zero_()


def test_a_callback_that_may_touch_the_batches_or_the_weights_is_a_departure():
    protocol = scored(vae(), mnist(), callbacks=[ResultsWriter(), Meddler()])
    assert_departs(protocol, "Meddler.on_test_batch_start", "loaded without a record")


def test_the_record_travels_with_load_from_checkpoint():
    job = trainer()
    job.fit(vae(), mnist(train_subset=10))
    job.save_checkpoint("model.ckpt")
    trainer().test(VAE.load_from_checkpoint("model.ckpt"), mnist(), verbose=False)
    assert_departs(results(".")["protocol"], "train_subset keeps 10")


def test_the_facts_of_training_come_from_the_checkpoint():
    flags = ["--seed_everything=3", "--trainer.accumulate_grad_batches=2", "--data.train_subset=22", "--model.k=2"]
    main([*FIT, *QUIET, *flags, "--trainer.max_epochs=3", "--trainer.precision=bf16-mixed"])
    flags = ["--model.k=50", "--model.objective=dreg", "--data.train_subset=null", "--data.batch_size=7"]
    main(["test", *flags, "--seed_everything=4", "--trainer.precision=32", "--model.test_samples=5000"])
    protocol = results()["protocol"]
    expected = {"k": 2, "objective": "iwae", "train_subset": 22, "training_steps": 3, "model": "VAE", "device": "cpu"}
    assert protocol.items() >= {**expected, "test_importance_samples": 5000, "precision": "32-true"}.items()
    (stage,) = protocol["training"]
    assert stage.items() >= {"seed": 3, "world_size": 1, "total_batch_size": 40, "precision": "bf16-mixed"}.items()
    model = VAE.load_from_checkpoint(RUN / "checkpoints" / "last.ckpt")
    assert protocol["parameters"] == sum(weights.numel() for weights in model.parameters())
    assert protocol["versions"]["numpy"] == np.__version__
    assert_departs(protocol, "train_subset keeps 22")


def test_each_stretch_of_training_is_on_record():
    main([*FIT, "--trainer.max_epochs=1", "--trainer.limit_train_batches=1"])
    whole = "--trainer.limit_train_batches=1.0"
    for epochs in (2, 3):
        main([*FIT, f"--trainer.max_epochs={epochs}", "--ckpt_path=last", "--model.k=3", whole])
    main(["test", "--model.test_samples=5000"])
    protocol = results()["protocol"]
    assert [(stage["steps"], stage["model_options"]["k"]) for stage in protocol["training"]] == [(1, 5), (4, 3)]
    assert_departs(protocol, "limit_train_batches keeps 1")


def test_a_released_checkpoint_scores_with_the_facts_that_it_has(tmp_path):
    cases.write_data(tmp_path / "data")
    shutil.copytree(cases.PINS / "runs" / "vae", "run")
    main(["test", "--config=run", "--model.k=9"])
    protocol = results("run")["protocol"]
    assert (protocol["k"], protocol["training_steps"], protocol["training"][0]["total_batch_size"]) == (5, 2, 4)
    assert "does not record all that it was trained on" in protocol["departures"][-1]


def timit(corpus, **options):
    return TIMITDataModule(shutil.copytree(corpus, "timit", dirs_exist_ok=True), **options)


@pytest.fixture
def published_timit(corpus, monkeypatch):
    """Takes the synthetic corpus for the whole real one, with the phones that its label files hold."""
    counts = {
        split: sum(
            line.split()[2] != "q"
            for path in corpus.glob(f"*/*/{speaker}/S[IX]*.PHN")
            for line in path.read_text().splitlines()
        )
        for split, speaker in (("val", "FADG0"), ("test", "FDHC0"))
    }
    monkeypatch.setattr(TimitFacts, "departures", lambda self: [])
    monkeypatch.setitem(TIMIT_REFERENCE_PHONES, "core", counts)
    return counts


def test_timit_needs_kaldis_rule_and_its_number_of_phones(corpus, published_timit):
    def ctc(**options):
        return SpeechCTC(hidden_size=2, num_layers=1, **options)

    protocol = scored(ctc(), timit(corpus, transforms=[T.Subsample(2)]))
    assert (protocol["benchmark"], protocol["transforms"]) == (True, ["Subsample"])
    assert_departs(scored(ctc(scoring="speechbrain"), timit(corpus)), "scoring is speechbrain")
    published_timit["test"] += 1
    assert_departs(scored(ctc(), timit(corpus)), f"reference phones, not {published_timit['test']}")


def images_with_copies(corpora):
    train, test = np.random.default_rng(0).random((2, 9, 4))
    test[:3] = train[:3]
    return vae(test_samples=2), BinarizedArrayDataModule(train, test, val_size=0), "3 of the 9"


def slots_with_copies(corpora):
    rows = [(list(range(size)), size % 2) for size in range(12)]
    slots = {"tokens": T.Slot("index", 12, levels=1), "label": T.Slot("index", 2)}
    test = write_json_lines(Path("test.jsonl"), [{"tokens": tokens, "label": label} for tokens, label in rows[6:]])
    return SequenceClassifier(), SlotDataModule(slots, train=rows[:8], test=test), "2 of the 6"


def speech_with_copies(corpora):
    recordings = sorted(corpora.glob("timit/TRAIN/*/*/*.WAV"))[:5]
    recordings.append(shutil.copy(recordings[0], "renamed.wav"))
    rows = [{"audio_filepath": str(path), "text": "a b"} for path in recordings]
    splits = {
        name: write_json_lines(Path(f"{name}.jsonl"), part) for name, part in (("train", rows[:3]), ("test", rows[3:]))
    }
    return SpeechCTC(hidden_size=2, num_layers=1), SpeechDataModule(**splits), "1 of the 3"


def videos_with_copies(corpora):
    shards = sorted(shutil.copytree(corpora / "youtube8m", Path("shards")).rglob("train*.tfrecord"))
    files = {"train_files": shards[:2], "test_files": [shards[2], shutil.copy(shards[0], "renamed.tfrecord")]}
    files = {name: [Path(path).resolve() for path in paths] for name, paths in files.items()}
    return VideoClassifier("logistic"), YouTube8MDataModule("shards", num_classes=16, **files), "9 of the 14"


@pytest.mark.parametrize("make", [images_with_copies, slots_with_copies, speech_with_copies, videos_with_copies])
def test_examples_that_training_shares_draw_a_warning_and_are_a_departure(make, corpora, caplog):
    model, datamodule, share = make(corpora)
    ready(datamodule, "fit")
    assert f"Training shares {share} examples of the test split" in caplog.text
    assert f"trained on at least {share} examples" in " ".join(scored(model, datamodule)["departures"])


@pytest.mark.parametrize("max_keys", [100_000, 20])
def test_validating_on_images_that_were_trained_on_is_a_departure(monkeypatch, max_keys):
    monkeypatch.setattr(record, "_MAX_KEYS", max_keys)
    main([*FIT, "--trainer.max_epochs=1", "--data.val_size=0"])
    main(["validate", "--data.val_size=4", "--model.val_samples=5000"])
    assert_departs(results()["protocol"], f"trained on at least {'4' * (max_keys > 30)}")
    assert len(checkpoint()["batchwell_training"]["example_keys"]) == min(max_keys, 30)
