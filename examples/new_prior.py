"""Train it by: batchwell fit --model examples.new_prior.MixtureVAE --data ..."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Normal

from batchwell.models import LatentModel


class MixtureVAE(LatentModel):
    """A VAE whose prior is a learned mixture. Only `log_weights` is required."""

    def __init__(self, latent_size: int = 16, num_components: int = 10, **options: Any) -> None:
        super().__init__(**options)
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(784, 200), nn.SiLU(), nn.Linear(200, 2 * latent_size))
        self.decoder = nn.Sequential(nn.Linear(latent_size, 200), nn.SiLU(), nn.Linear(200, 784))
        self.centres = nn.Parameter(torch.randn(num_components, latent_size))

    def log_weights(self, image: Tensor, k: int) -> Tensor:
        mean, log_std = self.encoder(image).chunk(2, dim=1)
        z = (posterior := Normal(mean, log_std.exp())).rsample([k])
        components = Normal(self.centres, 1).log_prob(z[:, :, None]).sum(-1)
        log_prior = components.logsumexp(-1) - torch.tensor(len(self.centres)).log()
        pixels = Bernoulli(logits=self.decoder(z))
        return pixels.log_prob(image.flatten(1)).sum(-1) + log_prior - posterior.log_prob(z).sum(-1)

    def encode(self, images: Tensor) -> Tensor:
        return self.encoder(images).chunk(2, dim=1)[0]

    def decode(self, latent: Tensor) -> Tensor:
        return self.decoder(latent).sigmoid().view(-1, 1, 28, 28)

    def sample_prior(self, noise: Tensor) -> Tensor:
        return self.centres[torch.randint(len(self.centres), [len(noise)])] + noise
