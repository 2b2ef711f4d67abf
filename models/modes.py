"""Running a model without dropout or half precision, whatever it trains with."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn


def precise(values: Tensor) -> Tensor:
    """Half precision is too coarse for sums of log-densities."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Puts all layers in evaluation mode, and afterwards gives each its own mode back."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def full_precision(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Computes in float32 at least. Rounding in half precision would lift an importance-weighted bound too high."""
    weights = [each for each in chain(model.parameters(), model.buffers()) if each.is_floating_point()]
    halves: list[tuple[Tensor, Tensor]] = []
    default = torch.get_default_dtype()
    try:
        for tensor in (each for each in weights if each.itemsize < 4):
            with torch.inference_mode(tensor.is_inference()):  # or it could not be trained afterwards
                halves.append((tensor, tensor.data))
                tensor.data = tensor.data.float()
        torch.set_default_dtype(torch.promote_types(default, torch.float32))
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_default_dtype(default)
        for tensor, half in halves:
            tensor.data = half
