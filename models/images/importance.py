"""The importance-weighted bound L_k from many samples, in bounded memory and with noise that is keyed by image."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

CACHED_ROWS = 500  # the pixels of this many samples fit in a CPU's cache


class ImportanceSampler:
    """Estimates bounds, and hands the model its noise meanwhile."""

    def __init__(self) -> None:
        self._generators: list[torch.Generator] = []  # one for each image that is being scored

    def draw_noise(self, k: int, count: int, size: int, device: torch.device) -> Tensor:
        """Standard normal noise `[k, count, size]`, which outside `estimate` is the global generator's."""
        if not self._generators:
            return torch.randn(count, k, size, device=device).transpose(0, 1)
        if count != len(self._generators):
            raise ValueError(f"draw_noise needs the number of images, {len(self._generators)}, but got {count}.")
        noise = torch.stack([torch.randn(k, size, generator=each, dtype=torch.float32) for each in self._generators])
        return noise.to(device, torch.get_default_dtype()).transpose(0, 1)

    def estimate(
        self,
        log_weights: Callable[[Tensor, int], Tensor],
        images: Tensor,
        keys: Sequence[int],
        *,
        seed: int,
        num_samples: int,
        samples_per_call: int,
    ) -> Tensor:
        """Each image's bound, `[B]`, from `log_weights(images, k)` as `[B, k]`."""
        rows = min(CACHED_ROWS, samples_per_call) if images.is_cpu else 10 * samples_per_call
        group_size = max(rows // min(num_samples, samples_per_call), 1)
        counts = [min(samples_per_call, num_samples - done) for done in range(0, num_samples, samples_per_call)]
        bounds = []
        try:  # the fork leaves the global generators as they were
            with torch.random.fork_rng([] if images.is_cpu else [images.device], device_type=images.device.type):
                for start in range(0, len(images), group_size):
                    group = images[start : start + group_size]
                    self._seed_generators(seed, keys[start : start + group_size], images.device)
                    bounds.append(log_mean_exp(torch.cat([log_weights(group, k) for k in counts], dim=1)))
        finally:
            self._generators = []
        return torch.cat(bounds)

    def _seed_generators(self, seed: int, keys: Sequence[int], device: torch.device) -> None:
        self._generators = [torch.Generator().manual_seed(_mix(seed, key)) for key in keys]
        of_group = _mix(seed, *keys, len(keys))  # for a model that draws its own noise
        torch.default_generator.manual_seed(of_group)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(of_group)


def log_mean_exp(log_weights: Tensor) -> Tensor:
    """The logarithm of the mean weight over the last axis."""
    return log_weights.logsumexp(dim=-1) - math.log(log_weights.shape[-1])


def _mix(*key: int) -> int:
    return int(np.random.SeedSequence(key).generate_state(1)[0])
