"""The VAE's networks and its importance weights."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from batchwell.models.images.latent import CACHED_ROWS
from batchwell.models.modes import precise


class VAENetwork(nn.Module):
    """A chain of diagonal Gaussian layers above Bernoulli pixels, with a standard normal prior on top.

    Images are flat, `[B, D]`. The noise that samples the layers is `[B, k, sum(latent_sizes)]`.
    """

    def __init__(self, data_dim: int, hidden_sizes: Sequence[int], latent_sizes: Sequence[int]) -> None:
        super().__init__()
        self.latent_sizes = list(latent_sizes)
        levels = list(zip([data_dim, *latent_sizes], hidden_sizes, latent_sizes, strict=False))
        # A Gaussian's network gives its mean and the logarithm of its standard deviation.
        self.encoders = nn.ModuleList(_Perceptron(below, hidden, size, 2) for below, hidden, size in levels)
        self.priors = nn.ModuleList(_Perceptron(size, hidden, below, 2) for below, hidden, size in levels[1:])
        self.decoder = _Perceptron(latent_sizes[0], hidden_sizes[0], data_dim, 1)

    def log_weights(self, images: Tensor, noise: Tensor, *, doubly_reparameterized: bool = False) -> Tensor:
        """Log p(x, z) - log q(z | x) for each sample, `[B, k]`."""
        # The Gaussians' constants are left out: each layer has one in p and one in q.
        below, latents, log_q = images.unsqueeze(1), [], noise.new_zeros(())
        for encoder, epsilon in zip(self.encoders, noise.split(self.latent_sizes, dim=-1), strict=True):
            mean, log_std = _gaussian(encoder(below))
            below = torch.addcmul(mean, log_std.exp(), epsilon)
            if doubly_reparameterized:
                # Densities see a view, so that a hook on it weighs each path to the encoders just once.
                latents.append(below.view_as(below))
                # q's parameters get no gradient as such, but the layer below still moves this one's density.
                fixed = (mean.detach(), log_std.detach())
                if len(latents) > 1:
                    weights = {name: parameter.detach() for name, parameter in encoder.named_parameters()}
                    fixed = _gaussian(functional_call(encoder, weights, latents[-2]))
                log_q = log_q + _log_normal(latents[-1], *fixed)
            else:
                latents.append(below)
                log_q = log_q - 0.5 * epsilon.square().sum(-1) - log_std.sum(-1)

        log_p = self._log_bernoulli(images, latents[0]) - 0.5 * latents[-1].square().sum(-1)
        for prior, latent, above in zip(self.priors, latents, latents[1:], strict=False):
            log_p = log_p + _log_normal(latent, *_gaussian(prior(above)))
        log_weights = log_p - log_q

        if doubly_reparameterized and log_weights.requires_grad:
            # The bound's gradient weighs each sample by its share; DReG squares that for the encoders.
            shares = log_weights.detach().softmax(dim=1).unsqueeze(-1)
            for latent in latents:
                latent.register_hook(lambda gradient: gradient * shares)
        return log_weights

    def posterior_means(self, images: Tensor) -> list[Tensor]:
        """Each layer's posterior mean, given the mean of the layer below."""
        means = [images]
        for encoder in self.encoders:
            means.append(encoder(means[-1]).chunk(2, dim=-1)[0])
        return means[1:]

    def sample_prior(self, noise: Tensor) -> Tensor:
        """A draw of all layers from the prior, side by side. `noise` is `[N, sum(latent_sizes)]`."""
        *lower, top = noise.split(self.latent_sizes, dim=-1)
        latents = [top]
        for prior, epsilon in zip(reversed(self.priors), reversed(lower), strict=True):
            mean, log_std = prior(latents[0]).chunk(2, dim=-1)
            latents.insert(0, mean + log_std.exp() * epsilon)
        return torch.cat(latents, dim=-1)

    def _log_bernoulli(self, images: Tensor, latent: Tensor) -> Tensor:
        signs = (2 * images - 1).unsqueeze(1)
        # The quick way below branches on the data, which a compiled graph cannot do.
        if torch.is_grad_enabled() or not latent.is_cpu or torch.compiler.is_compiling():
            return self._log_sigmoids(signs, latent)
        parts = latent.split(max(CACHED_ROWS // len(images), 1), dim=1)
        quick = torch.cat([self._log_sigmoids_by_products(signs, part) for part in parts], dim=1)
        if (overflowed := quick.isinf()).any():
            return torch.where(overflowed, torch.cat([self._log_sigmoids(signs, part) for part in parts], dim=1), quick)
        return quick

    def _log_sigmoids(self, signs: Tensor, latent: Tensor) -> Tensor:
        return functional.logsigmoid(precise(self.decoder(latent)) * signs).sum(-1)

    def _log_sigmoids_by_products(self, signs: Tensor, latent: Tensor) -> Tensor:
        """The same in place, with one logarithm for up to 16 pixels. It is infinite if they cost 88 nats together."""
        # A pixel's probability is 1 / (1 + exp(-sign * logit)), and exp2 takes half the time of exp.
        heads, scales = self.decoder.heads, precise(signs) * -math.log2(math.e)
        factors = precise(self.decoder.hidden(latent) @ heads.weight.T)
        torch.addcmul(heads.bias * scales, factors, scales, out=factors).exp2_().add_(1)
        for _ in range(4):
            if factors.shape[-1] % 2 == 0:
                left, right = factors.chunk(2, dim=-1)
                factors = left.mul_(right)
        return -factors.contiguous().log_().sum(-1)


class _Perceptron(nn.Module):
    """Two tanh layers, then linear heads side by side. Each matrix and each head starts Glorot-uniform."""

    def __init__(self, input_size: int, hidden_size: int, head_size: int, num_heads: int) -> None:
        super().__init__()
        self.first = nn.Linear(input_size, hidden_size)
        self.second = nn.Linear(hidden_size, hidden_size)
        self.heads = nn.Linear(hidden_size, num_heads * head_size)
        for weight in (self.first.weight, self.second.weight, *self.heads.weight.detach().chunk(num_heads)):
            nn.init.xavier_uniform_(weight)
        for layer in (self.first, self.second, self.heads):
            nn.init.zeros_(layer.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.heads(self.hidden(inputs))
        return outputs

    def hidden(self, inputs: Tensor) -> Tensor:
        return _tanh(self.second(_tanh(self.first(inputs.to(self.first.weight.dtype)))))


def _tanh(values: Tensor) -> Tensor:
    if values.requires_grad or not values.is_cpu or values.dtype != torch.float32:
        return values.tanh()
    return values.mul_(2).sigmoid_().mul_(2).sub_(1)  # on the CPU, twice as fast as torch's tanh


def _gaussian(outputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_std = precise(outputs).chunk(2, dim=-1)
    return mean, log_std


def _log_normal(values: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    return -0.5 * ((values - mean) * (-log_std).exp()).square().sum(-1) - log_std.sum(-1)
