"""The importance-weighted autoencoder of Burda, Grosse and Salakhutdinov (2016)."""

import math
from bisect import bisect_right
from itertools import accumulate
from typing import Any, Literal, get_args

import numpy as np
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from batchwell.arguments import one_of, whole_number
from batchwell.batch import Batch
from batchwell.models.base import ReferenceModel, Spec
from batchwell.models.metrics.latent import ActiveUnits, MeanNLL
from batchwell.models.vae_network import CACHED_ROWS, Objective, VAENetwork, log_mean_exp

STAGE_ENDS = list(accumulate(3**stage for stage in range(8)))

_ACCELERATOR_ROWS = 50_000  # samples at once: enough to fill a GPU
_SAMPLES_A_DRAW = 5000


class VAE(ReferenceModel):
    """A variational autoencoder of binary images, with the paper's architecture, initialisation and schedule.

    It reads `image` and `index`, and reports `val/nll` and `test/nll` in nats per image, and `test/active_units`.

    Args:
        num_layers: Stochastic layers.
        objective: The mean of the log-weights, their log-mean-exp, or that with the doubly
            reparameterized gradient of Tucker et al. (2019).
        k: Importance samples per image in training.
        hidden_sizes: The width of the tanh layers below each stochastic layer; by default 200, then 100.
        latent_sizes: Each stochastic layer's size; by default 50 for one layer, and 100 and 50 for two.
        learning_rate: Adam's rate at the start.
        schedule: The paper's eight `stages`, of 3^i epochs each, over which the rate falls tenfold; or a
            `cosine` down to 0, which suits short runs.
        schedule_epochs: Where the schedule ends. Another value than the default rescales all the stages.
        betas: Adam's decay rates, as in the paper. Its code used 0.99 for the first.
        eps: Adam's epsilon. The default equals the paper's 1e-4 on a loss summed over 20 images.
        val_samples: Importance samples per image for `val/nll`.
        test_samples: Importance samples per image for `test/nll` and for predictions.
        eval_seed: Keys those samples, with each image's `index`.
        spec: A datamodule's `spec`, to build the layers at once.
    """

    monitor = ("val/nll", "min")
    scored_fields = ("image",)
    scoring_options = ("val_samples", "test_samples", "eval_seed")
    scoring_members = ("log_likelihood", "_estimate", "_flat")

    def __init__(
        self,
        *,
        num_layers: Literal[1, 2] = 1,
        objective: Objective = "iwae",
        k: int = 5,
        hidden_sizes: list[int] | None = None,
        latent_sizes: list[int] | None = None,
        learning_rate: float = 1e-3,
        schedule: Literal["stages", "cosine"] = "stages",
        schedule_epochs: int = STAGE_ENDS[-1],
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 5e-6,
        val_samples: int = 50,
        test_samples: int = 5000,
        eval_seed: int = 0,
        spec: Spec | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="spec")
        one_of("num_layers", num_layers, (1, 2))
        one_of("objective", objective, get_args(Objective))
        one_of("schedule", schedule, ("stages", "cosine"))
        self.hidden_sizes = self.hparams["hidden_sizes"] or [200, 100][:num_layers]
        self.latent_sizes = self.hparams["latent_sizes"] or [100, 50][-num_layers:]
        for name, sizes in (("hidden_sizes", self.hidden_sizes), ("latent_sizes", self.latent_sizes)):
            if len(sizes) != num_layers or min(sizes) < 1:
                raise ValueError(
                    f"{name} needs one positive size for each of num_layers={num_layers}, but got {sizes}."
                )
        for name in ("k", "schedule_epochs", "val_samples", "test_samples"):
            whole_number(name, self.hparams[name])
        self.objective, self.k, self.eval_seed = objective, k, eval_seed
        self.val_samples, self.test_samples = val_samples, test_samples
        self.val_nll, self.test_nll = MeanNLL(), MeanNLL()
        self.active_units = ActiveUnits(sum(self.latent_sizes))
        self.active_units_by_layer = nn.ModuleList(map(ActiveUnits, self.latent_sizes if num_layers > 1 else []))
        self.use_spec(spec)

    def needs(self, spec: Spec) -> dict[str, Any]:
        shape = self.field(spec, "image")["shape"]
        if None in shape:
            raise ValueError(f"VAE needs images of one size, but the data's have the shape {shape}.")
        return {"image shape": shape}

    def build(self, spec: Spec) -> None:
        self.image_shape = spec["fields"]["image"]["shape"]
        self.network = VAENetwork(math.prod(self.image_shape), self.hidden_sizes, self.latent_sizes)

    def start_from_statistics(self, spec: Spec) -> None:
        bias = self.network.decoder.heads.bias
        # The statistic is of the stored images, which a transform may have resized. A bias of zeros is untrained.
        if len(spec.get("output_bias", ())) == len(bias) and (bias.is_meta or not bias.any()):
            bias.detach().copy_(torch.tensor(spec["output_bias"]))

    @property
    def protocol(self) -> dict[str, Any]:
        return {
            **{name: self.hparams[name] for name in ("num_layers", "objective", "k", "eval_seed")},
            "unit": "nats per image",
            "val_importance_samples": self.val_samples,
            "test_importance_samples": self.test_samples,
        }

    def forward(self, images: Tensor) -> Tensor:
        """Each image's training bound on its log-likelihood, `[B]`, with noise from torch's global generator."""
        flat = self._flat(images)
        noise = torch.randn(len(flat), self.k, sum(self.latent_sizes), device=flat.device)
        return self.network.bound(flat, noise, self.objective)

    @torch.no_grad()
    def log_likelihood(self, images: Tensor, index: Tensor | None = None, num_samples: int | None = None) -> Tensor:
        """The bound L_k of each binary image, `[B]`, in bounded memory; k is `test_samples` by default.

        An image's samples depend only on `eval_seed` and its `index`, which is by default its row.
        """
        flat, num_samples = self._flat(_binary(images)), num_samples or self.test_samples
        keys = range(len(flat)) if index is None else index.tolist()
        generators = [self._generator(key) for key in keys]
        rows = CACHED_ROWS if flat.device.type == "cpu" else _ACCELERATOR_ROWS
        step = max(rows // num_samples, 1)
        with torch.autocast(flat.device.type, enabled=False):  # a score must not depend on the training precision
            groups = range(0, len(flat), step)
            return torch.cat(
                [self._estimate(flat[i : i + step], generators[i : i + step], num_samples) for i in groups]
            )

    def encode(self, images: Tensor) -> Tensor:
        """The posterior means of all layers side by side, the lowest first, `[B, sum(latent_sizes)]`."""
        return torch.cat(self.network.posterior_means(self._flat(images)), dim=-1)

    def reconstruct(self, images: Tensor) -> Tensor:
        """Each pixel's probability of being on, decoded from the lowest layer's posterior mean."""
        latent = self.encode(images)[:, : self.latent_sizes[0]]
        return torch.sigmoid(self.network.decoder(latent)).reshape(images.shape)

    @torch.no_grad()
    def sample(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        """The pixel probabilities of `count` new images. `generator` is a CPU generator."""
        self.require_spec()
        noise = torch.randn(count, sum(self.latent_sizes), generator=generator).to(self.device)
        return self.network.generate(noise).reshape(count, *self.image_shape)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images = batch["image"] if batch_idx else _binary(batch["image"])  # checking waits for the device
        loss = -self.forward(images).mean()
        self.log_training_loss(loss, len(images))
        return loss

    def validation_step(self, batch: Batch) -> None:
        self.val_nll.update(self.log_likelihood(batch["image"], batch["index"], self.val_samples))
        self.log("val/nll", self.val_nll, prog_bar=True, batch_size=len(batch["index"]))

    def test_step(self, batch: Batch) -> None:
        self.test_nll.update(self.log_likelihood(batch["image"], batch["index"]))
        means = self.encode(batch["image"])
        self.active_units.update(means)
        metrics: dict[str, Any] = {"test/nll": self.test_nll, "test/active_units": self.active_units}
        for number, metric in enumerate(self.active_units_by_layer):
            assert isinstance(metric, ActiveUnits)
            metric.update(means.split(self.latent_sizes, dim=1)[number])
            metrics[f"test/active_units_{number + 1}"] = metric
        self.log_dict(metrics, batch_size=len(means))

    def predict_step(self, batch: Batch) -> dict[str, Tensor]:
        return {"nll": -self.log_likelihood(batch["image"], batch["index"]), "latent": self.encode(batch["image"])}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        options = self.hparams
        # Lightning refuses to clip the gradients of a fused optimizer under mixed precision.
        clips = bool(self.attached_trainer and self.attached_trainer.gradient_clip_val)
        fused = self.device.type in ("cpu", "cuda") and not clips
        adam = torch.optim.Adam(
            self.parameters(), options["learning_rate"], options["betas"], options["eps"], fused=fused
        )
        schedule, num_epochs = options["schedule"], options["schedule_epochs"]
        return [adam], [LambdaLR(adam, lambda epoch: _share_of_rate(schedule, epoch, num_epochs))]

    def _flat(self, images: Tensor) -> Tensor:
        self.require_spec()
        if math.prod(images.shape[1:]) != math.prod(self.image_shape):
            raise ValueError(
                f"This VAE takes a batch of images of shape {self.image_shape}, but got {list(images.shape)}."
            )
        return images.flatten(1).to(self.network.decoder.heads.bias.dtype)

    def _generator(self, index: int) -> torch.Generator:
        seed = np.random.SeedSequence([self.eval_seed, index]).generate_state(1)
        return torch.Generator().manual_seed(int(seed[0]))

    def _estimate(self, images: Tensor, generators: list[torch.Generator], num_samples: int) -> Tensor:
        # Drawn on the CPU and in blocks of a fixed size, the samples are the same on every device.
        log_weights = []
        for start in range(0, num_samples, _SAMPLES_A_DRAW):
            shape = (min(_SAMPLES_A_DRAW, num_samples - start), sum(self.latent_sizes))
            noise = torch.stack([torch.randn(shape, generator=generator) for generator in generators])
            log_weights.append(self.network.log_weights(images, noise.to(images.device)))
        return log_mean_exp(torch.cat(log_weights, dim=1))


def _share_of_rate(schedule: str, epoch: int, num_epochs: int) -> float:
    if schedule == "cosine":
        return (1 + math.cos(math.pi * min(epoch / num_epochs, 1))) / 2
    return float(10 ** (-bisect_right(STAGE_ENDS[:-1], epoch * STAGE_ENDS[-1] / num_epochs) / 7))


def _binary(images: Tensor) -> Tensor:
    if not ((images == 0) | (images == 1)).all():
        raise ValueError(
            "The VAE's Bernoulli likelihood needs pixels of 0 and 1, but the images hold other values. "
            "Use the binarization 'dynamic' or 'threshold'."
        )
    return images
