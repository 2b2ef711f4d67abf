"""Quaternion layers (Parcollet et al. 2018). Channels are four equal blocks: the parts r, i, j and k."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class _QuaternionLayer(nn.Module):
    """Holds a quarter of a real layer's weights, as `weight` `[4, out / 4, in / 4, ...]`."""

    def __init__(self, num_inputs: int, num_outputs: int, kernel: tuple[int, ...], bias: bool) -> None:
        super().__init__()
        if min(num_inputs, num_outputs) < 4 or num_inputs % 4 or num_outputs % 4:
            raise ValueError(
                f"{type(self).__name__} needs sizes that are multiples of 4, but got {num_inputs} and {num_outputs}."
            )
        self.weight = nn.Parameter(torch.empty(4, num_outputs // 4, num_inputs // 4, *kernel))
        self.bias = nn.Parameter(torch.empty(num_outputs)) if bias else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """In polar form: a random imaginary direction, a uniform angle, and a modulus that keeps He's variance."""
        shape = self.weight.shape[1:]
        modulus = torch.randn(4, *shape).norm(dim=0) / math.sqrt(2 * math.prod(shape[1:]))
        angle, direction = math.tau * torch.rand(shape), functional.normalize(torch.randn(3, *shape), dim=0)
        self.weight.copy_(modulus * torch.cat([angle.cos()[None], angle.sin() * direction]))
        if self.bias is not None:
            self.bias.zero_()

    def real_weight(self) -> Tensor:
        """The weight of the real layer that computes the Hamilton product of `weight` and the input."""
        r, i, j, k = self.weight
        rows = ((r, -i, -j, -k), (i, r, -k, j), (j, k, r, -i), (k, -j, i, r))
        return torch.cat([torch.cat(row, dim=1) for row in rows])


class QuaternionLinear(_QuaternionLayer):
    """`nn.Linear` on quaternions.

    Args:
        in_features: The number of real inputs, four per quaternion.
        out_features: The number of real outputs.
        bias: Whether to add one.
    """

    def __init__(self, in_features: int, out_features: int, *, bias: bool = True) -> None:
        super().__init__(in_features, out_features, (), bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.real_weight(), self.bias)


class QuaternionConv2d(_QuaternionLayer):
    """`nn.Conv2d` on quaternions.

    Args:
        in_channels: The number of real input channels, four per quaternion.
        out_channels: The number of real output channels.
        kernel_size: As in `nn.Conv2d`.
        stride: Likewise.
        padding: Likewise.
        dilation: Likewise.
        bias: Whether to add one.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        *,
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] | str = 0,
        dilation: int | tuple[int, int] = 1,
        bias: bool = True,
    ) -> None:
        kernel = (kernel_size, kernel_size) if isinstance(kernel_size, int) else tuple(kernel_size)
        super().__init__(in_channels, out_channels, kernel, bias)
        self.stride, self.padding, self.dilation = stride, padding, dilation

    def forward(self, maps: Tensor) -> Tensor:
        return functional.conv2d(maps, self.real_weight(), self.bias, self.stride, self.padding, self.dilation)
