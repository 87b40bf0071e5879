"""Apex's compiled module for batch norm's passes. Nothing here records an autograd graph.

The channels are dimension 1, or the last dimension in the `_c_last` forms.
"""

from functools import partial

import torch
from torch import Tensor

from apexjit.ops import channels
from apexjit.ops.channel_norm import takes_kernels
from apexjit.ops.channels import Layout
from apexjit.ops.dtypes import wide_dtype


def _arrange(
    axis: int, x: Tensor, alike: dict[str, Tensor | None], *per_channel: Tensor | None
) -> tuple[Tensor, Layout, bool]:
    channels.check(x, axis, *per_channel)
    for name, tensor in alike.items():
        channels.check_alike(name, tensor, x)
    return *channels.arrange(x, axis), takes_kernels(x)


def _table(x: Tensor, mean: Tensor, invstd: Tensor) -> Tensor:
    return channels.given_statistics(mean, invstd, wide_dtype(x))


@torch.no_grad()
def _mean_var(axis: int, x: Tensor, /) -> list[Tensor]:
    x, layout, kernels = _arrange(axis, x, {})
    parts = channels.partial_moments(x, layout, kernels)
    count, mean, squares = channels.merge_moments(parts, layout.groups, kernels)[0, 0]
    return [value.to(wide_dtype(x)) for value in (mean, squares / count.clamp(min=1))]


@torch.no_grad()
def welford_parallel(
    means: Tensor, variances: Tensor, counts: Tensor, eps: float, /
) -> list[Tensor]:
    """Merge the ranks' means and biased variances into the mean, unbiased variance and invstd."""
    if means.dim() != 2 or variances.shape != means.shape or counts.numel() != len(means):
        shapes = [list(tensor.shape) for tensor in (means, variances, counts)]
        raise RuntimeError(f"Expected shapes [ranks, C], [ranks, C] and [ranks], not {shapes}.")
    counts = counts.double().reshape(-1, 1).expand_as(means)
    parts = torch.stack([counts, means, counts * variances], 1).where(counts[:, None] > 0, 0)
    count, mean, squares = channels.merge_moments(
        parts[None], means.shape[1], takes_kernels(means)
    )[0, 0]
    results = mean, squares / (count - 1), (squares / count + float(eps)).rsqrt()
    return [result.to(wide_dtype(means)) for result in results]


@torch.no_grad()
def _forward(
    axis: int,
    x: Tensor,
    z: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    relu: bool,
    /,
) -> Tensor:
    x, layout, kernels = _arrange(axis, x, {"z": z}, mean, invstd, weight, bias)
    table = _table(x, mean, invstd)
    return channels.apply(x, z, table, weight, bias, layout, "relu" if relu else "", kernels)


def batchnorm_forward(
    x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None, /
) -> Tensor:
    return _forward(1, x, None, mean, invstd, weight, bias, False)


@torch.no_grad()
def relu_bw_c_last(
    dy: Tensor,
    x: Tensor,
    z: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    /,
) -> Tensor:
    channels.check_alike("The gradient", dy, x)
    y = _forward(-1, x, z, mean, invstd, weight, bias, False)
    return torch.ops.aten.threshold_backward(dy, y, 0)


@torch.no_grad()
def _reduce(
    axis: int, dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, /
) -> list[Tensor]:
    """The sums of dy and of dy * (x - mean), and the gradients of the weight and the bias."""
    x, layout, kernels = _arrange(axis, x, {"The gradient": dy}, mean, invstd, weight)
    inputs = channels.laid_out_as(x, dy), x, None, _table(x, mean, torch.ones_like(invstd))
    total, along = channels.gradient_sums(*inputs, None, None, layout, "", kernels)[0][0]
    if weight is None:
        return [total, along, mean.new_empty(0), mean.new_empty(0)]
    return [total, along, (along * invstd).to(weight.dtype), total.to(weight.dtype, copy=True)]


@torch.no_grad()
def _backward(
    axis: int,
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    along: Tensor,
    counts: Tensor,
    /,
) -> Tensor:
    x, layout, kernels = _arrange(axis, x, {"The gradient": dy}, mean, invstd, weight, total, along)
    table = _table(x, mean, invstd)
    means = torch.stack([total, along * invstd]) / counts.sum()
    means = (means if weight is None else means * weight).to(table.dtype)[None]
    dy = channels.laid_out_as(x, dy)
    return channels.input_gradient(dy, x, table, weight, None, means, layout, "", kernels)


welford_mean_var, welford_mean_var_c_last = partial(_mean_var, 1), partial(_mean_var, -1)
batchnorm_forward_c_last = partial(_forward, -1)
reduce_bn, reduce_bn_c_last = partial(_reduce, 1), partial(_reduce, -1)
batchnorm_backward, batchnorm_backward_c_last = partial(_backward, 1), partial(_backward, -1)
