"""The bound L_5000 of the paper's one-layer model, with untrained weights, on one thread."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Normal

from batchwell.models import VAE
from benchmarks.harness import Side, Work, compare

NUM_IMAGES, NUM_SAMPLES = 10, 5000


def run(folder: Path) -> Iterator[str]:
    """Both sides draw the same samples, so their bounds must agree."""
    yield compare(
        "L_5000, one thread",
        Side("batchwell `VAE.log_likelihood`", f"{__name__}:ours"),
        [Side("one pass through `torch.distributions`", f"{__name__}:with_distributions")],
        floors=[Side("the matrix products", f"{__name__}:floor")],
        amount=NUM_IMAGES,
        unit="images/s",
        tolerance=0.01,
    )


def ours() -> Work:
    """The public method."""
    model, images = _model_and_images()
    return Work(lambda: model.log_likelihood(images), lambda: {"bound": model.log_likelihood(images)})


def with_distributions() -> Work:
    """The textbook form, with its argument checks turned off."""
    model, images = _model_and_images()
    encoder, decoder = (
        nn.Sequential(net.first, nn.Tanh(), net.second, nn.Tanh(), net.heads)
        for net in (model.network.encoders[0], model.network.decoder)
    )
    torch.distributions.Distribution.set_default_validate_args(False)

    @torch.inference_mode()
    def bound(index: int, image: Tensor) -> Tensor:
        torch.default_generator.manual_seed(int(np.random.SeedSequence([0, index]).generate_state(1)[0]))
        mean, log_std = encoder(image).chunk(2)
        posterior = Normal(mean, log_std.exp())
        latents = posterior.rsample((NUM_SAMPLES,))
        log_p = Bernoulli(logits=decoder(latents)).log_prob(image).sum(-1) + Normal(0, 1).log_prob(latents).sum(-1)
        return (log_p - posterior.log_prob(latents).sum(-1)).logsumexp(0) - math.log(NUM_SAMPLES)

    def bounds() -> dict[str, Tensor]:
        return {"bound": torch.stack([bound(index, image) for index, image in enumerate(images)])}

    return Work(bounds, bounds)


def floor() -> Work:
    """The decoder's three products, in pieces that fit the cache."""
    decoder, latents = _model_and_images()[0].network.decoder, torch.randn(500, 50)

    @torch.inference_mode()
    def one_pass() -> None:
        for _ in range(NUM_IMAGES * NUM_SAMPLES // len(latents)):
            latents @ decoder.first.weight.T @ decoder.second.weight.T @ decoder.heads.weight.T

    return Work(one_pass)


def _model_and_images() -> tuple[VAE, Tensor]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return VAE(spec={"fields": {"image": {"shape": [784]}}}), (torch.rand(NUM_IMAGES, 784) < 0.13).float()
