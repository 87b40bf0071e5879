"""Group norm with a fused SiLU. The output has the input's dtype and memory format."""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from apexjit.ops import channel_norm, channels
from apexjit.ops.channel_norm import Settings
from apexjit.ops.channels import Activation
from apexjit.ops.tracing import being_transformed
from apexjit.runtime import kernels_forced, use_kernels

# Below these sizes the host is the limit, and torch's native operators cost it less than a Python
# Function and six launches do. torch gives each group of each sample one block.
_NATIVE_BYTES = 4 * 2**20
_NATIVE_VALUES_PER_GROUP = 2**16

# With channels last, torch's CPU variance is mean(x²) - mean², which is good up to this mean / std.
_LARGEST_NATIVE_OFFSET = 4


def activation_named(name: str | None) -> Activation:
    if name and name.lower() not in ("silu", "swish"):
        raise ValueError(f"act is {name!r}; use 'silu', its other name 'swish', or None.")
    return "silu" if name else ""


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: Activation,
) -> Tensor:
    x, settings = _prepare(x, groups, weight, bias, eps, activation)
    if _torch_serves(x, groups, weight, bias):
        sizes = x.shape[0], x.shape[1], prod(x.shape[2:])
        channels_last = x.is_cpu and x.dim() in (4, 5) and not x.is_contiguous()
        y, mean, invstd = torch.native_group_norm(
            x if channels_last else x.contiguous(), weight, bias, *sizes, groups, eps
        )
        if not channels_last or (mean * invstd).abs().max() <= _LARGEST_NATIVE_OFFSET:
            return channels.laid_out_as(x, channels.activate(y, activation))
    return channel_norm.normalize(x, None, weight, bias, settings)


def _torch_serves(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None) -> bool:
    if is_compiling() or being_transformed() or not x.numel():
        return False
    if use_kernels(x) and (
        x.nbytes >= _NATIVE_BYTES
        or x.numel() >= _NATIVE_VALUES_PER_GROUP * x.shape[0] * groups
        or kernels_forced()
    ):
        return False
    dtypes = {tensor.dtype for tensor in (weight, bias) if tensor is not None}
    return dtypes <= {x.dtype} or (x.is_cpu and dtypes == {channels.wide_dtype(x)})


def _prepare(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: Activation,
) -> tuple[Tensor, Settings]:
    channels.check(x, 1, weight, bias)
    if groups < 1 or x.shape[1] % groups:
        raise RuntimeError(f"{x.shape[1]} channels cannot be divided into {groups} groups.")
    x, layout = channels.arrange(x, 1, groups)
    return x, Settings(layout, float(eps), activation)


class _WithStatistics(channel_norm.ChannelNorm):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *others: Any) -> Any:
        y, statistics = channel_norm.forward_and_save(ctx, x, x, *others)
        ctx.mark_non_differentiable(statistics)
        return y, statistics


def forward(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: Activation,
) -> tuple[Tensor, Tensor]:
    """The output, and flat pairs of each group's mean and mean of squares."""
    x, settings = _prepare(x, groups, weight, bias, eps, activation)
    y, statistics = _WithStatistics.apply(x, None, weight, bias, settings)
    mean, invstd, _ = statistics.unbind(1)
    return y, torch.stack([mean, (invstd**-2 - eps).addcmul(mean, mean)], -1).flatten()


def backward(
    dy: Tensor,
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: Activation,
) -> tuple[Tensor | None, ...]:
    """The gradients of `x`, `weight` and `bias`, with no graph.

    The statistics are taken afresh, since a mean of squares loses the variance under a large mean.
    """
    x, settings = _prepare(x, groups, weight, bias, eps, activation)
    channels.check_alike("The gradient", dy, x)
    with torch.no_grad():
        statistics = channel_norm.statistics_of(x, settings, channel_norm.takes_kernels(x))
        dx, _, *rest = channel_norm.backward(dy, x, None, weight, bias, statistics, settings)
    return dx, *rest
