"""`ConvVAE` is a true density on images of any size, and trains, resumes and loads like the other models."""

import itertools

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback
from torch.distributions import Bernoulli, Normal

from batchwell.datamodules import BinarizedArrayDataModule
from batchwell.models import ConvVAE
from tests.support.helpers import quiet_trainer, ready
from tests.support.jobs import assert_carries_on, train

SMALL = {"channels": 4, "hidden_size": 8, "latent_size": 3, "encoder_depth": 1, "decoder_depth": 1}
SHAPES = [[1, 28, 28], [3, 5, 9], [6, 7], [1, 1, 1]]


def disturbed(module):
    """A new prior is the standard normal, which would hide any mistake in the flow."""
    torch.manual_seed(0)
    for weights in module.parameters():
        weights.data.add_(0.05 * torch.randn_like(weights))
    return module


def conv_vae(shape, **options):
    torch.manual_seed(0)
    return disturbed(ConvVAE(**{**SMALL, **options}, spec={"fields": {"image": {"shape": shape}}}))


def bars(size=40, **options):
    images = np.zeros((size, 6, 6), np.uint8)
    images[np.arange(size), np.arange(size) % 6] = 255
    return BinarizedArrayDataModule(images, images[:6].copy(), val_size=6, **options)


@pytest.mark.parametrize("shape", SHAPES)
def test_patches_join_to_the_image(shape):
    images, patches = torch.rand(2, *shape) + 1, conv_vae(shape).patches
    cut = patches.cut(images)
    assert cut.shape[1:] == patches.shape
    assert (cut == 0).sum() == 2 * patches.num_padded
    assert torch.equal(patches.join(cut), images)


@pytest.mark.parametrize(("size", "steps"), [(1, 1), (2, 0), (5, 1), (5, 3)])
def test_the_priors_density_is_that_of_its_draws(size, steps):
    prior = conv_vae([4, 4], latent_size=size, prior_steps=steps).prior.double()
    noise = torch.randn(size, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(prior.sample, noise)
    torch.testing.assert_close(prior(prior.sample(noise)), Normal(0, 1).log_prob(noise).sum() - jacobian.slogdet()[1])


@pytest.mark.parametrize("shape", SHAPES)
def test_log_weights_agree_with_torchs_distributions(shape):
    model, images = conv_vae(shape).double(), (torch.rand(2, *shape) < 0.5).double()
    torch.manual_seed(1)
    found = model.log_weights(images, 1)[0]
    torch.manual_seed(1)
    mean, log_std = model.encoder(model.patches.cut(images))
    z = mean + log_std.exp() * model.draw_noise(1, 2, 3)[0]
    log_joint = Bernoulli(model.decode(z)).log_prob(images).flatten(1).sum(1) + model.prior(z)
    log_q = Normal(mean, log_std.exp()).log_prob(z).sum(1)
    torch.testing.assert_close(found, log_joint - log_q)


def test_the_likelihoods_of_all_images_add_up_to_one():
    model = conv_vae([1, 1, 3], latent_size=2)
    model.encoder.linear[-1].bias.data[2:] += 1.5  # a proposal wider than the prior has weights of low variance
    images = torch.tensor(list(itertools.product([0.0, 1.0], repeat=3))).view(-1, 1, 1, 3)
    assert model.log_likelihood(images).exp().sum().item() == pytest.approx(1, abs=0.02)


def test_the_path_derivative_has_the_mean_of_the_whole_gradient():
    image, gradients = torch.ones(1, 1, 2, 2), []
    for objective in ("elbo", "iwae"):
        model = conv_vae([1, 2, 2], objective=objective)
        model.log_weights(image, 20_000).mean().backward()
        gradients.append(model.encoder.linear[-1].bias.grad)
    assert not torch.equal(*gradients)
    torch.testing.assert_close(*gradients, atol=0.08, rtol=0)


def test_a_score_does_not_depend_on_the_batch():
    model, images = conv_vae([3, 5, 9]), (torch.rand(4, 3, 5, 9) < 0.5).float()
    alone = [model.log_likelihood(images[[row]], torch.tensor([row]), 100) for row in range(4)]
    torch.testing.assert_close(model.log_likelihood(images, num_samples=100), torch.cat(alone))


def test_it_starts_from_the_training_mean():
    data = ready(bars())
    model = ConvVAE(**SMALL, spec=data.spec)
    torch.testing.assert_close(model.patches.join(model.decoder.offset[None])[0], data.train_bias)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "64-true"])
@pytest.mark.matrix
def test_it_learns_and_works_from_its_checkpoint_alone(precision):
    torch.manual_seed(0)
    model = ConvVAE(**{**SMALL, "channels": 8, "hidden_size": 32}, learning_rate=0.02, warmup_steps=5, k=4)
    trainer = quiet_trainer(max_epochs=60, check_val_every_n_epoch=60, gradient_clip_val=200, precision=precision)
    trainer.fit(model, bars(batch_size=17))
    assert trainer.callback_metrics["val/nll"] < 8  # independent pixels cost 16.2 nats, and the six bars 1.8
    trainer.save_checkpoint("model.ckpt")
    loaded, images = ConvVAE.load_from_checkpoint("model.ckpt"), torch.eye(6).view(6, 1, 6, 1).expand(-1, -1, -1, 6)
    torch.testing.assert_close(loaded.encode(images), model.encode(images).float(), atol=1e-4, rtol=1e-4)
    assert (loaded.reconstruct(images) - images).abs().mean() < 0.15
    assert loaded.sample(5).shape == (5, 1, 6, 6)


@pytest.mark.parametrize(("batch_size", "accumulate"), [(17, 1), (9, 2)])
def test_the_rate_rises_and_then_falls_to_zero(batch_size, accumulate, caplog):
    rates = []
    note = LambdaCallback(
        on_before_optimizer_step=lambda trainer, model, adam: rates.append(adam.param_groups[0]["lr"])
    )
    model = ConvVAE(**SMALL, learning_rate=0.12, warmup_steps=2, schedule_epochs=3, val_samples=1)
    trainer = quiet_trainer(max_epochs=4, callbacks=[note], accumulate_grad_batches=accumulate)
    trainer.fit(model, bars(batch_size=batch_size))
    assert rates == pytest.approx([0.06, 0.10, 0.08, 0.06, 0.04, 0.02, 0, 0])
    assert "The learning rate is 0 after epoch 3" in caplog.text


@pytest.mark.filterwarnings("ignore:When using `Trainer")
def test_the_rate_follows_the_epochs_when_their_steps_change():
    rates = []
    note = LambdaCallback(
        on_train_epoch_end=lambda trainer, _: rates.append(trainer.optimizers[0].param_groups[0]["lr"])
    )
    model = ConvVAE(**SMALL, learning_rate=0.04, warmup_steps=0, schedule_epochs=4, val_samples=1)
    quiet_trainer(max_epochs=4, callbacks=[note, GradientAccumulationScheduler({1: 4})]).fit(model, bars(batch_size=9))
    assert rates == pytest.approx([0.03, 0.02, 0.01, 0])


def test_it_resumes_exactly():
    def job():
        return ConvVAE(**SMALL, warmup_steps=2, schedule_epochs=3, val_samples=2), bars(batch_size=12)

    whole = train(job, save_in="saved", gradient_clip_val=1)
    for name in ("e0b1", "e0end", "e1b2"):
        assert_carries_on(train(job, resume=whole.checkpoints[name], gradient_clip_val=1), whole, name)


def test_images_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match=r"needs images \[C, H, W\] or \[H, W\].*\[784\]"):
        conv_vae([784])
    with pytest.raises(ValueError, match="channels first"):
        conv_vae([8, 8, 3])
    with pytest.raises(ValueError, match=r"shape \[1, 4, 6\], but got \[2, 1, 6, 4\]"):
        conv_vae([1, 4, 6]).encode(torch.zeros(2, 1, 6, 4))


@pytest.mark.parametrize(("name", "value"), [("channels", 0), ("prior_steps", -1), ("objective", "dreg")])
def test_a_wrong_option_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        ConvVAE(**{name: value})
