"""Group norm with a fused SiLU. The output has the input's dtype and memory format."""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from apexjit.ops import channel_norm, channels
from apexjit.ops.channel_norm import Norm, State
from apexjit.ops.channels import Activation
from apexjit.ops.dtypes import wide_dtype
from apexjit.ops.tracing import being_transformed
from apexjit.runtime import kernels_forced, use_kernels

# Below these sizes the host is the limit, and torch's native operators cost it less than a Python
# Function and six launches do. torch gives each group of each sample one block, and copies an
# input whose channels are last.
_NATIVE_BYTES = 4 * 2**20
_NATIVE_VALUES_PER_GROUP = 2**16

# With channels last, torch's CPU variance is mean(x²) - mean², which is good up to this mean / std.
_LARGEST_NATIVE_OFFSET = 4

_STATELESS = State()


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
    if is_compiling() or being_transformed():
        return _traceable(x, groups, weight, bias, eps, activation)
    if _torch_serves(x, groups, weight, bias):
        channels.check(x, 1, weight, bias)
        x, _ = channels.arrange(x, 1, groups)
        sizes = x.shape[0], x.shape[1], prod(x.shape[2:])
        channels_last = x.is_cpu and x.dim() in (4, 5) and not x.is_contiguous()
        y, mean, invstd = torch.native_group_norm(
            x if channels_last else x.contiguous(), weight, bias, *sizes, groups, eps
        )
        if not channels_last or (mean * invstd).abs().max() <= _LARGEST_NATIVE_OFFSET:
            return channels.laid_out_as(x, channels.activate(y, activation))
    norm = Norm(1, groups, float(eps), activation)
    return channel_norm.normalize(x, None, weight, bias, norm, _STATELESS)


def _traceable(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: Activation,
) -> Tensor:
    """torch's own operator, which Inductor fuses with its neighbours and exporters know."""
    channels.check(x, 1, weight, bias)
    wide = wide_dtype(x)
    weight, bias = (None if tensor is None else tensor.to(wide) for tensor in (weight, bias))
    y = torch.group_norm((x.contiguous() if x.is_cpu else x).to(wide), groups, weight, bias, eps)
    y = channels.activate(y, activation).to(x.dtype)
    return y.movedim(1, -1).contiguous().movedim(-1, 1) if x.stride(1) < x.stride(-1) else y


def _torch_serves(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None) -> bool:
    if not x.numel() or x.dim() < 2:
        return False
    faster = (
        x.nbytes < _NATIVE_BYTES
        and x.numel() < _NATIVE_VALUES_PER_GROUP * x.shape[0] * groups
        and x.is_contiguous()
        and not kernels_forced()
    )
    if not faster and use_kernels(x):
        return False
    dtypes = {tensor.dtype for tensor in (weight, bias) if tensor is not None}
    return dtypes <= {x.dtype} or (x.is_cpu and dtypes == {wide_dtype(x)})


class _WithStatistics(channel_norm.ChannelNorm):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        y, statistics = channel_norm.forward_and_save(ctx, *args)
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
    norm = Norm(1, groups, float(eps), activation)
    y, statistics = _WithStatistics.apply(x, None, weight, bias, norm, _STATELESS)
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
    channels.check(x, 1, weight, bias)
    channels.check_alike("The gradient", dy, x)
    norm, kernels = Norm(1, groups, float(eps), activation), channel_norm.takes_kernels(x)
    with torch.no_grad():
        x, layout = channels.arrange(x, 1, groups)
        parts, wide = channels.partial_moments(x, layout, kernels), wide_dtype(x)
        statistics = channels.statistics_from(parts, groups, norm.eps, wide, None, kernels)
        dx, _, *rest = channel_norm.backward(dy, x, None, statistics, weight, bias, norm, kernels)
    return dx, *rest
