"""A protocol and a record of training hold only the options that are known to have had their effect."""

import json
from functools import wraps

import numpy as np
import pytest
import torch
from lightning.pytorch.cli import LightningCLI

from batchwell.callbacks import ResultsWriter
from batchwell.cli import main
from batchwell.datamodules import BinarizedArrayDataModule, TIMITDataModule
from batchwell.models import VAE, ConvVAE, LatentModel, SpeechCTC
from tests.support.commands import results
from tests.support.helpers import quiet_trainer, ready
from tests.support.records import training_stages

pytestmark = pytest.mark.usefixtures("mnist")

SMALL = {VAE: {"hidden_sizes": [2]}, ConvVAE: {"channels": 2, "hidden_size": 2, "latent_size": 2}}


def images():
    return BinarizedArrayDataModule(*np.random.default_rng(0).random((2, 4, 4, 4)), val_size=0)


def replacing(base, method):
    @wraps(inherited := getattr(base, method))  # Lightning reads a step's signature
    def own(self, *args):
        return inherited(self, *args)

    return type("Own", (base,), {method: own})


def scored(model, data, *, fit=True):
    trainer = quiet_trainer(max_epochs=1, limit_train_batches=1, limit_val_batches=0, callbacks=[ResultsWriter()])
    if fit:
        trainer.fit(model, data)
    trainer.test(model, data, verbose=False)
    return results(".")["protocol"]


class BetaVAE(VAE):
    def training_step(self, batch, batch_idx):
        return 4 * self.encode(batch["image"]).square().sum()


@pytest.mark.parametrize("base", [VAE, ConvVAE])
@pytest.mark.parametrize("method", ["training_step", "forward", "log_weights"])
def test_another_loss_has_no_objective(base, method):
    protocol = scored(replacing(base, method)(**SMALL[base], objective="iwae", test_samples=2), images())
    options = protocol["training"][0]["model_options"]
    assert not {"objective", "k"} & {*protocol, *options}
    assert "iwae" not in json.dumps(protocol)
    assert (protocol["test_importance_samples"], "learning_rate" in options) == (2, True)


@pytest.mark.filterwarnings("ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning")  # from LightningCLI
@pytest.mark.filterwarnings("ignore:.*will be overridden by `LightningCLI")
def test_another_optimizer_has_no_schedule_and_keeps_the_objective(monkeypatch):
    sized = f"--model.spec={json.dumps(ready(images()).spec)}"  # that optimizer is made before any data is seen
    monkeypatch.setattr("sys.argv", ["train.py", sized, "--model.test_samples=2", "--optimizer=SGD"])
    patched = LightningCLI(VAE, run=False, seed_everything_default=0, trainer_defaults={"logger": False}).model
    subclass = replacing(VAE, "configure_optimizers")(**SMALL[VAE], test_samples=2)
    for protocol in (scored(patched, images()), scored(subclass, images())):
        assert (protocol["objective"], protocol["k"]) == ("iwae", 5)
        assert not {"learning_rate", "schedule", "schedule_epochs", "betas"} & {
            *protocol["training"][0]["model_options"]
        }


def test_a_secret_among_a_models_options_is_not_recorded():
    class Keyed(VAE):
        @property
        def options_in_effect(self):
            return {**super().options_in_effect, "api_key": "dummy-key"}

        @property
        def protocol(self):
            return {**super().protocol, "teacher": "https://amy:dummy-key@127.0.0.1/weights"}

    model = Keyed(**SMALL[VAE], test_samples=2)
    assert "dummy-key" not in json.dumps([scored(model, images()), training_stages(model)])


def test_runs_that_differ_in_an_unknown_option_are_not_pooled(capsys):
    for name, k in (("a", 1), ("b", 2), ("c", 2)):
        model = BetaVAE(**SMALL[VAE], k=k, test_samples=2)
        trainer = quiet_trainer(max_epochs=1, callbacks=[ResultsWriter()], default_root_dir=f"runs/{name}")
        trainer.fit(model, images())
        trainer.test(model, images(), verbose=False)
    capsys.readouterr()
    main(["compare", "runs", "--json"])
    (table,) = json.loads(capsys.readouterr().out)["tables"]
    assert [row["runs"] for row in table["rows"]] == [["runs/a"], ["runs/b", "runs/c"]]


def test_each_stage_has_what_was_known_of_it():
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(VAE(**SMALL[VAE], k=3, test_samples=2), images())
    trainer.save_checkpoint("iwae.ckpt")
    model = BetaVAE.load_from_checkpoint("iwae.ckpt", k=9)
    assert scored(model, images(), fit=False)["k"] == 3
    protocol = scored(model, images())
    assert [stage["model_options"].get("k") for stage in protocol["training"]] == [3, None]
    assert "k" not in protocol


def test_what_an_earlier_version_claimed_of_a_subclass_is_dropped_on_loading():
    trainer, model = quiet_trainer(max_epochs=1), BetaVAE(**SMALL[VAE], test_samples=2)
    trainer.fit(model, images())
    trainer.save_checkpoint("beta.ckpt")
    saved = torch.load("beta.ckpt")
    (stage,) = saved["batchwell_training"]["stages"]
    del stage["model_options"]["other_options"]
    stage["model_options"] |= {"objective": "iwae", "k": 5}
    torch.save(saved, "beta.ckpt")
    assert training_stages(BetaVAE.load_from_checkpoint("beta.ckpt")) == training_stages(model)


def test_weights_without_a_record_have_no_objective():
    model = VAE(**SMALL[VAE], test_samples=2)
    assert not {"objective", "k"} & {*scored(model, images(), fit=False)}
    assert scored(model, images())["objective"] == "iwae"
    model.load_state_dict(model.state_dict())
    assert not {"objective", "k"} & {*scored(model, images(), fit=False)}


class FixedK(LatentModel):
    def __init__(self):
        super().__init__(objective="elbo", k=7, test_samples=2)
        self.logit = torch.nn.Parameter(torch.zeros(()))

    def log_weights(self, image, k):
        return torch.distributions.Bernoulli(logits=self.logit).log_prob(image).flatten(1).sum(1).expand(k, -1)


def test_the_objective_is_the_one_in_effect():
    model = FixedK()
    model.k = 3
    assert scored(model, images()).items() >= {"objective": "elbo", "k": 3}.items()


@pytest.mark.parametrize(("method", "decoding"), [("decode", None), ("best_path", None), ("losses", "best path")])
def test_another_search_is_not_called_the_best_path(corpus, method, decoding):
    protocol = scored(replacing(SpeechCTC, method)(hidden_size=2, num_layers=1), TIMITDataModule(corpus))
    assert (protocol.get("decoding"), protocol["scoring"]) == (decoding, "kaldi")
