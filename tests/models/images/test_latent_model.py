"""A user's own model, whose likelihood is known exactly, gets everything from `log_weights`."""

import json
import math
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, Categorical

from batchwell.callbacks import ResultsWriter
from batchwell.cli import main
from batchwell.datamodules import BinarizedArrayDataModule, BinarizedMNISTDataModule
from batchwell.models import LatentModel
from tests.support.helpers import QUIET, quiet_trainer, read_json_lines, ready
from tests.support.image_files import publish_mnist, write_mnist
from tests.support.ranks import on_ranks


class Mixture(LatentModel):
    """Bernoulli components, with a uniform prior and a uniform proposal."""

    def __init__(self, pixels: int = 6, **options):
        super().__init__(**options)
        self.logits = nn.Parameter(torch.randn(3, pixels, generator=torch.Generator().manual_seed(0)))
        self.dropout = nn.Dropout(0.1)
        self.calls = []

    def by_component(self, image):
        return Bernoulli(logits=self.dropout(self.logits)).log_prob(image.flatten(1)[:, None]).sum(-1)

    def exact(self, image):
        return self.eval().by_component(image).logsumexp(1) - math.log(3)

    def log_weights(self, image, k):
        self.calls.append(k * len(image))
        return self.by_component(image).T.gather(0, torch.randint(3, (k, len(image)), device=image.device))


class ExactPosterior(Mixture):
    def log_weights(self, image, k):
        joint = self.by_component(image) - math.log(3)
        z = (posterior := Categorical(logits=joint)).sample([k])
        return joint.T.gather(0, z) - posterior.log_prob(z)


def images(count=12):
    return (torch.rand(count, 6, generator=torch.Generator().manual_seed(count)) < 0.5).float()


def data(**options):
    return BinarizedArrayDataModule(images(40), images(), val=images(7), **options)


def scores(model, batch_size=5, **options):
    return quiet_trainer(**options).test(model, data(batch_size=batch_size), verbose=False)[0]


@pytest.mark.parametrize(("kind", "samples", "tolerance"), [(ExactPosterior, 1, 1e-5), (Mixture, 20_001, 0.01)])
def test_the_nll_and_its_standard_error_are_the_exact_ones(kind, samples, tolerance):
    model = kind(test_samples=samples)
    found, exact = scores(model), model.exact(images()).detach()
    expected = {"test/nll": -exact.mean().item(), "test/nll_stderr": exact.std().item() / math.sqrt(12)}
    assert found == pytest.approx(expected, abs=tolerance)
    assert max(model.calls, default=0) <= 500


def test_the_objectives_are_the_mean_and_the_log_mean_exp():
    x, reference = images(), Mixture().eval()
    elbo, iwae = (Mixture(objective=name, k=20_000).eval()(x) for name in ("elbo", "iwae"))
    torch.testing.assert_close(elbo, reference.by_component(x).mean(1), atol=0.05, rtol=0)
    torch.testing.assert_close(iwae, reference.exact(x), atol=0.05, rtol=0)
    assert (iwae > elbo + 0.05).any()


def test_scores_repeat_and_leave_the_model_and_the_generator_as_they_were():
    model, state = Mixture(test_samples=3), torch.get_rng_state()
    first = model.log_likelihood(images())
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert torch.equal(model.log_likelihood(images()), first)
    assert model.training
    assert model.dropout.training
    assert scores(model) == scores(model) != scores(Mixture(test_samples=3, eval_seed=1))


@pytest.mark.matrix
def test_a_full_score_does_not_depend_on_the_batch_size_or_the_ranks():
    alone = scores(Mixture())
    assert scores(Mixture(), batch_size=12) == alone
    assert on_ranks(2, scores_on_two_ranks) == [alone, alone]


def scores_on_two_ranks():
    return scores(Mixture(), devices=2)


def test_the_command_line_trains_scores_and_predicts():
    for name, count in (("train", 40), ("val", 7), ("test", 12)):
        np.save(name, images(count))
    files = ["--data=BinarizedArrayDataModule", *(f"--data.{name}={name}.npy" for name in ("train", "val", "test"))]
    model = [f"--model={__name__}.Mixture", "--model.learning_rate=0.1", "--model.objective=elbo"]
    main(["fit", *files, *model, "--trainer.max_epochs=9", *QUIET])
    for command in ("test", "predict"):
        main([command, "--ckpt_path=best"])
    saved = json.loads(Path("runs/default/results.json").read_text())
    loaded = Mixture.load_from_checkpoint("runs/default/checkpoints/best.ckpt")
    exact = -loaded.exact(images())
    assert exact.mean() < -Mixture().exact(images()).mean()
    assert [row["nll"] for row in read_json_lines("runs/default/predictions.jsonl")] == pytest.approx(
        exact.tolist(), abs=0.03
    )
    assert (
        saved["protocol"].items() >= {"model": "Mixture", "objective": "elbo", "test_importance_samples": 5000}.items()
    )
    assert [path.name for path in Path("runs/default/pictures").iterdir()] == ["curves.png"]


def test_it_can_earn_the_benchmark(monkeypatch):
    write_mnist(Path("data"))
    publish_mnist(Path("data"), monkeypatch)
    job = Mixture(784), BinarizedMNISTDataModule("data", val_size=0, download=False)
    trainer = quiet_trainer(max_epochs=1, callbacks=[ResultsWriter()])
    trainer.fit(*job)
    trainer.test(*job, verbose=False)
    assert json.loads(Path("results.json").read_text())["protocol"]["departures"] == []


def test_a_model_with_all_its_layers_takes_bare_loaders():
    datamodule, model = ready(data()), Mixture(test_samples=4)
    quiet_trainer(max_epochs=1).fit(model, datamodule.train_dataloader(), datamodule.val_dataloader())
    assert quiet_trainer().test(model, datamodule.test_dataloader(), verbose=False)[0]["test/nll"] < 6


def test_half_precision_is_scored_in_float32_and_trains_on():
    model = Mixture(test_samples=50)
    half = scores(model, precision="bf16-true")
    assert model.logits.dtype == torch.bfloat16
    quiet_trainer(max_steps=1, precision="bf16-true").fit(deepcopy(model), data())
    assert not model.logits.is_inference()
    assert half == pytest.approx(scores(model.float()), abs=1e-5)


class Normed(Mixture):
    def __init__(self, norm: nn.Module, **options):
        super().__init__(k=3, **options)
        self.norm = norm

    def encode(self, images):
        return self.norm(images)

    def decode(self, latent):
        return self.dropout(latent).sigmoid()


def test_fixed_options_and_modules_stay_out_of_a_checkpoint():
    trainer = quiet_trainer(max_steps=1)
    trainer.fit(Normed(nn.BatchNorm1d(6), test_samples=7), data())
    trainer.save_checkpoint("model.ckpt")
    loaded = Normed.load_from_checkpoint("model.ckpt", norm=nn.BatchNorm1d(6), weights_only=True)
    assert (loaded.k, loaded.test_samples) == (3, 7)


def test_drawing_uses_no_dropout_and_changes_no_statistics():
    model = Normed(nn.BatchNorm1d(6))
    model.use_spec(ready(data()).spec)
    model.sample(3)
    torch.testing.assert_close(model.reconstruct(images()), images().sigmoid())
    assert model.norm.training
    assert not model.norm.running_mean.any()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"log_weights": LatentModel.log_weights}, "must define log_weights"),
        (
            {"log_weights": lambda self, image, k: torch.zeros(len(image), k)},
            r"\[k, B\], here \[3, 5\], but gave \[5, 3\]",
        ),
        ({"log_weights": lambda self, image, k: None}, "but gave NoneType"),
        ({"encode": lambda self, image: (image, image)}, "must return one tensor"),
    ],
)
def test_a_broken_contract_is_named(members, message):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        scores(type("Broken", (Mixture,), members)(test_samples=3))


@pytest.mark.gpu
def test_scores_repeat_on_cuda():
    model = Mixture().cuda()
    found = model.log_likelihood(images().cuda())
    assert torch.equal(found, model.log_likelihood(images().cuda()))
    torch.testing.assert_close(found, model.exact(images().cuda()), atol=0.08, rtol=0)
