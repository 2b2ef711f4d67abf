import math
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.distributions import Bernoulli, Normal

from batchwell.datamodules import BinarizedArrayDataModule
from batchwell.models import VAE
from batchwell.models.metrics.latent import ActiveUnits, MeanNLL
from tests.support.helpers import quiet_trainer, ready
from tests.support.numbers import Numbers

IMAGE = torch.tensor([[1.0, 0, 1, 1]], dtype=torch.float64)


def bound_from(model, images, noise, objective):
    """The training bound with the given noise, `[B, k, latent units]`."""
    model.objective, model.k = objective, noise.shape[1]
    with patch.object(model, "draw_noise", return_value=noise.transpose(0, 1)):
        return model(images)


def spec(*shape):
    return {"fields": {"image": {"shape": list(shape)}}}


def tiny(num_layers, **options):
    """Four pixels and one unit a layer, so that the latent variables can be integrated out."""
    sizes = {"hidden_sizes": [3] * num_layers, "latent_sizes": [1] * num_layers}
    return VAE(num_layers=num_layers, **sizes, spec=spec(4), **options).double()


def images(size=30, shape=(6, 6)):
    return np.random.default_rng(0).integers(0, 256, (size, *shape), np.uint8)


def quadrature(num_axes, num_nodes):
    """Nodes and weights that integrate over standard normal variables."""
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(num_nodes))
    grid = torch.cartesian_prod(*[torch.arange(num_nodes)] * num_axes).reshape(-1, num_axes)
    return nodes[grid], (weights / weights.sum())[grid].prod(dim=1)


def exact_log_likelihood(model):
    noise, weights = quadrature(len(model.latent_sizes), 80)
    return (
        (Bernoulli(model.decode(model.sample_prior(noise)).flatten(1)).log_prob(IMAGE).sum(-1).exp() @ weights)
        .log()
        .item()
    )


def expected_bound(model, objective, k, num_nodes=14):
    layers = len(model.latent_sizes)
    noise, weights = quadrature(k * layers, num_nodes)
    return bound_from(model, IMAGE.expand(len(noise), -1), noise.view(-1, k, layers), objective) @ weights


@pytest.mark.parametrize("num_layers", [1, 2])
def test_the_bounds_rise_to_the_exact_likelihood(num_layers):
    model = tiny(num_layers)
    exact = exact_log_likelihood(model)
    elbo, elbo_2, iwae_1, iwae_2 = (expected_bound(model, name, k).item() for name in ("elbo", "iwae") for k in (1, 2))
    assert elbo == pytest.approx(elbo_2) == pytest.approx(iwae_1)
    assert iwae_1 + 0.01 < iwae_2 < exact - 0.01
    assert model.log_likelihood(IMAGE, num_samples=200_000).item() == pytest.approx(exact, abs=0.01)


@pytest.mark.parametrize("num_layers", [1, 2])
def test_dreg_has_the_expected_gradient_of_iwae_but_not_each_sample_of_it(num_layers):
    model = tiny(num_layers)
    for parameter in model.parameters():
        parameter.detach().mul_(0.7)  # smooth enough for the quadrature

    def gradient(bound):
        return torch.cat([each.flatten() for each in torch.autograd.grad(bound, list(model.parameters()))])

    iwae, dreg = (gradient(expected_bound(model, name, k=2, num_nodes=20)) for name in ("iwae", "dreg"))
    torch.testing.assert_close(dreg, iwae, rtol=0, atol=2e-4)
    noise = torch.randn(1, 2, num_layers, dtype=torch.float64)
    iwae, dreg = (bound_from(model, IMAGE, noise, name).sum() for name in ("iwae", "dreg"))
    assert dreg.item() == pytest.approx(iwae.item())
    assert (gradient(dreg) - gradient(iwae)).abs().max() > 0.05


@pytest.mark.parametrize("largest_logit", [2, 12, 30])  # the larger ones overflow a product of probabilities
@pytest.mark.parametrize("with_gradients", [True, False])
def test_log_weights_equal_those_of_torch_distributions(with_gradients, largest_logit):
    network = VAE(num_layers=2, spec=spec(784)).network
    network.decoder.heads.bias.detach().uniform_(-largest_logit, largest_logit)
    x, noise = (torch.rand(3, 784) < 0.2).float(), torch.randn(3, 7, 150)

    def normal(outputs):
        mean, log_std = outputs.chunk(2, dim=-1)
        return Normal(mean, log_std.exp())

    q1 = normal(network.encoders[0](x[:, None]))
    h1 = q1.loc + q1.scale * noise[..., :100]
    q2 = normal(network.encoders[1](h1))
    h2 = q2.loc + q2.scale * noise[..., 100:]
    terms = [Bernoulli(logits=network.decoder(h1)).log_prob(x[:, None]), normal(network.priors[0](h2)).log_prob(h1)]
    terms += [Normal(0, 1).log_prob(h2), -q1.log_prob(h1), -q2.log_prob(h2)]
    with torch.set_grad_enabled(with_gradients):
        torch.testing.assert_close(
            network.log_weights(x, noise), sum(term.sum(-1) for term in terms), rtol=2e-6, atol=0
        )


def test_the_papers_architecture_and_initialisation():
    def count(*sizes):
        return sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))

    datamodule = ready(BinarizedArrayDataModule(images(shape=(28, 28))))
    one, two = (VAE(num_layers=layers, spec=datamodule.spec) for layers in (1, 2))
    assert sum(map(torch.numel, one.parameters())) == count(784, 200, 200, 100) + count(50, 200, 200, 784)
    lower, upper = (
        count(784, 200, 200, 200) + count(100, 200, 200, 784),
        count(100, 100, 100, 100) + count(50, 100, 100, 200),
    )
    assert sum(map(torch.numel, two.parameters())) == lower + upper
    encoder = one.network.encoders[0]
    assert encoder.heads.weight.abs().max().item() == pytest.approx(math.sqrt(6 / (200 + 50)), rel=0.01)
    assert not encoder.first.bias.any()
    assert torch.equal(one.network.decoder.heads.bias, datamodule.train_bias.flatten())


@pytest.mark.parametrize(("schedule_epochs", "scale"), [(3280, 1), (6560, 2)])
def test_the_eight_stages(schedule_epochs, scale):
    (optimizer,), (scheduler,) = tiny(1, schedule_epochs=schedule_epochs).configure_optimizers()
    rates = [optimizer.defaults["lr"] * scheduler.lr_lambdas[0](epoch) for epoch in range(schedule_epochs)]
    assert rates == pytest.approx([1e-3 * 10 ** (-stage / 7) for stage in range(8) for _ in range(scale * 3**stage)])


def test_an_images_score_depends_on_its_index_and_the_seed_alone():
    model, x, index = VAE(hidden_sizes=[8], spec=spec(30)), (torch.rand(5, 30) < 0.5).float(), torch.arange(5) + 7
    state = torch.get_rng_state()
    for num_samples in (3, 6000):
        whole = model.log_likelihood(x, index, num_samples)
        torch.testing.assert_close(model.log_likelihood(x[[3, 1]], index[[3, 1]], num_samples), whole[[3, 1]])
        assert (model.log_likelihood(x, index + 1, num_samples) != whole).all()
    model.eval_seed = 1
    assert (model.log_likelihood(x, index, 6000) != whole).all()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("objective", ["elbo", "iwae", "dreg"])
def test_training_learns_and_the_checkpoint_stands_alone(tmp_path, objective):
    stripes = np.eye(4, dtype=bool).repeat(9, axis=1)[np.arange(200) % 4].reshape(-1, 6, 6)
    model = VAE(objective=objective, hidden_sizes=[16], latent_sizes=[3], learning_rate=0.03, test_samples=1000)
    trainer = quiet_trainer(max_epochs=12)
    trainer.fit(model, BinarizedArrayDataModule(stripes, val_size=8, cache_dir=tmp_path))
    trainer.save_checkpoint(tmp_path / "model.ckpt", weights_only=False)
    loaded = VAE.load_from_checkpoint(tmp_path / "model.ckpt", weights_only=True)
    scores = [
        quiet_trainer().test(each, BinarizedArrayDataModule(test=stripes[:12], batch_size=size), verbose=False)[0]
        for each, size in ((model, 12), (loaded, 5))
    ]
    assert scores[0] == scores[1]
    assert math.log(4) - 0.1 < scores[0]["test/nll"] < 3  # independent pixels would score 20.2
    assert 1 <= scores[0]["test/active_units"] <= 3
    x = torch.from_numpy(stripes[:4, None]).float()
    assert torch.equal(loaded.reconstruct(x).round(), x)
    assert (loaded.encode(x).shape, loaded.sample(2).shape) == ((4, 3), (2, 1, 6, 6))


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_other_precisions_train_and_test(precision):
    model, trainer = (
        VAE(num_layers=2, objective="dreg", test_samples=10),
        quiet_trainer(max_epochs=1, precision=precision),
    )
    datamodule = BinarizedArrayDataModule(images(), images(5), val_size=5)
    trainer.fit(model, datamodule)
    scores = trainer.test(model, datamodule, verbose=False)[0]
    assert 36 * math.log(2) / 2 < scores["test/nll"] < 200
    assert scores["test/active_units"] == scores["test/active_units_1"] + scores["test/active_units_2"]


def test_data_that_does_not_fit_is_refused():
    trainer = quiet_trainer(max_epochs=1)
    with pytest.raises(ValueError, match=r"image shape was \[1, 5, 5\] and is now \[1, 6, 6\]"):
        trainer.fit(VAE(spec=spec(1, 5, 5)), BinarizedArrayDataModule(images()))
    with pytest.raises(ValueError, match="needs the field 'image'"):
        trainer.fit(VAE(), Numbers())
    with pytest.raises(ValueError, match="pixels of 0 and 1"):
        quiet_trainer(max_epochs=1).fit(VAE(), BinarizedArrayDataModule(images(), binarization="none"))
    loader = ready(BinarizedArrayDataModule(images())).train_dataloader()
    with pytest.raises(ValueError, match=r"spec=datamodule\.spec"):
        quiet_trainer(max_epochs=1).fit(VAE(), loader, loader)


def test_metrics():
    means = torch.tensor([[5.0, 0.11, 0.09], [5.0, -0.11, -0.09]])
    units, nll = ActiveUnits(3), MeanNLL()
    for row in means:
        units.update(row[None])
    nll.update(torch.tensor([-1.5, -2.5, -5.0]))
    assert (units.compute(), nll.compute()) == (1, 3)
    nll.update(torch.tensor([-torch.inf]))
    assert nll.compute().isnan()


@pytest.mark.parametrize("objective", ["iwae", "dreg"])
def test_training_reads_no_value_back_from_the_device(objective):
    model = VAE(num_layers=2, objective=objective, spec=spec(9)).to("meta")
    model(torch.empty(4, 9, device="meta")).mean().backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.gpu
@pytest.mark.parametrize("num_layers", [1, 2])
def test_cuda_agrees_with_the_cpu(num_layers):
    model, x = VAE(num_layers=num_layers, spec=spec(784)), (torch.rand(6, 784) < 0.2).float()
    noise, results = torch.randn(6, 5, sum(model.latent_sizes)), []
    for device in ("cpu", "cuda"):
        bound = bound_from(model.to(device), x.to(device), noise.to(device), "dreg")
        gradients = torch.autograd.grad(bound.mean(), list(model.parameters()))
        results.append([bound, model.log_likelihood(x.to(device)), *gradients])
    torch.testing.assert_close(*results, check_device=False, rtol=1e-3, atol=1e-3)
