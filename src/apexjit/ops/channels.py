"""The passes that batch norm and group norm share, each as a kernel and a twin.

Batch norm is the case of one sample, the whole batch, and one channel to a group. The passes
exchange small tables, which hold the same on either path so that ranks may differ in theirs:

- moments [samples, parts, 3, channels]: count, mean and summed squared deviation of each part;
- statistics [samples, 3, groups]: mean, inverse standard deviation and 1 / count;
- means [samples, 2, groups]: the means of weight * dy and of weight * dy * normalized input.

The twins of the forward passes are differentiable.
"""

from math import prod
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from apexjit.ops.dtypes import wide_dtype
from apexjit.runtime import fallback
from apexjit.runtime.lazy import LazyModule

_kernels = LazyModule("apexjit.kernels.channels")

Activation = Literal["", "relu", "silu"]


class Layout(NamedTuple):
    axis: int  # the dimension that holds the channels
    groups: int
    per_sample: bool
    sizes: tuple[int, int, int, int]  # the memory, as [samples, outer, channels, inner]


class Running(NamedTuple):
    mean: Tensor
    var: Tensor
    momentum: Tensor | float


def check(x: Tensor, axis: int, *per_channel: Tensor | None) -> None:
    """Raise unless `x` can be normalized with these parameters."""
    if x.dim() < 2:
        raise ValueError(f"Expected a batch and a channel dimension, but got {list(x.shape)}.")
    if not x.is_floating_point():
        raise RuntimeError(f"A norm needs floating-point input, not {x.dtype}. Use `.float()`.")
    shape, device = (x.shape[axis],), x.device
    for tensor in per_channel:
        if tensor is not None and (tensor.shape != shape or tensor.device != device):
            raise RuntimeError(
                f"The input, {list(x.shape)} on {device}, has {shape[0]} channels in dimension "
                f"{axis}, but a per-channel tensor is {list(tensor.shape)} on {tensor.device}."
            )


def check_alike(name: str, tensor: Tensor | None, x: Tensor) -> None:
    if tensor is not None and (tensor.shape != x.shape or tensor.device != x.device):
        raise RuntimeError(
            f"{name} must be {list(x.shape)} on {x.device}, as the input is, but it is "
            f"{list(tensor.shape)} on {tensor.device}."
        )


def arrange(x: Tensor, axis: int, groups: int | None = None) -> tuple[Tensor, Layout]:
    """`x`, copied if the kernels cannot walk it, and its layout. Group norm gives `groups`."""
    if groups is not None and (groups < 1 or x.shape[axis] % groups):
        raise RuntimeError(f"{x.shape[axis]} channels cannot be divided into {groups} groups.")
    last = axis == -1
    if not is_compiling() and not x.is_contiguous():  # the twins take any strides
        last = x.stride(axis) < x.stride(-2 if last else -1)
        place = x.dim() - 1 if last else 1
        if not _is_contiguous_with(x, axis, place):
            x = x.movedim(axis, place).contiguous().movedim(place, axis)
    shape = x.shape
    batch, channels, length = shape[0], shape[axis], prod(shape[2:] if axis == 1 else shape[1:-1])
    samples, batch = (1, batch) if groups is None else (batch, 1)
    outer, inner = (batch * length, 1) if last else (batch, length)
    return x, Layout(
        axis, groups or channels, groups is not None, (samples, outer, channels, inner)
    )


def _is_contiguous_with(x: Tensor, axis: int, place: int) -> bool:
    """`x.movedim(axis, place).is_contiguous()`, without the view, which would stop a replay."""
    dims, expected = list(zip(x.shape, x.stride(), strict=True)), 1
    dims.insert(place, dims.pop(axis))
    for size, stride in reversed(dims):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def laid_out_as(x: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, which has the shape of the dense `x`, with its elements in the same order."""
    if (
        is_compiling()
        or tensor.stride() == x.stride()
        or all(
            ours == theirs or size == 1
            for ours, theirs, size in zip(tensor.stride(), x.stride(), x.shape, strict=True)
        )
    ):
        return tensor
    return torch.empty_like(x, dtype=tensor.dtype).copy_(tensor)


def partial_moments(x: Tensor, layout: Layout, kernels: bool) -> Tensor:
    if kernels:
        with fallback:
            return _kernels.partial_moments(x, layout.sizes)
    samples, outer, channels, inner = layout.sizes
    values, dims = _grouped(x, layout), _positions(layout)
    mean = values.sum(dims, keepdim=True) / max(outer * inner, 1)
    squares = (values - mean).square().sum(dims, keepdim=True)
    count = torch.full_like(mean, outer * inner, dtype=torch.float64)
    return torch.stack([count, mean, squares], 1).view(samples, 1, 3, channels)


def merge_moments(parts: Tensor, groups: int, kernels: bool) -> Tensor:
    """The moments of each whole group, as one part in float64."""
    samples, rows, _, channels = parts.shape
    if kernels:
        with fallback:
            moments = parts.new_empty((samples, 1, 3, groups), dtype=torch.float64)
            _kernels.merge_moments(parts, moments, None, groups)
            return moments
    members = channels // max(groups, 1)
    counts, means, squares = parts.double().view(samples, rows, 3, groups, members).unbind(2)
    count = counts.sum((1, 3), keepdim=True)
    mean = (counts * means).sum((1, 3), keepdim=True) / count.clamp(min=1)
    squares = (squares + counts * (means - mean).square()).sum((1, 3), keepdim=True)
    return torch.stack([count, mean, squares], 2).squeeze(-1)


def statistics_from(
    parts: Tensor,
    groups: int,
    eps: float,
    dtype: torch.dtype,
    running: Running | None,
    kernels: bool,
) -> Tensor:
    """Also updates the running statistics, each if there are enough values to estimate it."""
    if kernels and (not running or (running.mean.is_contiguous() and running.var.is_contiguous())):
        with fallback:
            statistics = parts.new_empty((parts.shape[0], 3, groups), dtype=dtype)
            _kernels.merge_moments(parts, None, statistics, groups, eps, *running or ())
            return statistics
    count, mean, squares = merge_moments(parts, groups, False)[:, 0].unbind(1)
    if running is not None:
        with torch.no_grad():
            unbiased = squares / (count - 1)
            for old, new, needed in (running.mean, mean, 1), (running.var, unbiased, 2):
                blend = old.double() * (1 - running.momentum) + new[0] * running.momentum
                old.copy_(torch.where(count[0] >= needed, blend, old))
    share = 1 / count.clamp(min=1)
    return torch.stack([mean, (squares * share + eps).rsqrt(), share], 1).to(dtype)


def given_statistics(mean: Tensor, invstd: Tensor, dtype: torch.dtype) -> Tensor:
    """The table for batch norm with a known mean and invstd. Its count is 1."""
    return torch.stack([mean, invstd, torch.ones_like(invstd)]).to(dtype)[None]


def activate(y: Tensor, activation: Activation) -> Tensor:
    if activation == "relu":
        return torch.relu(y)
    return torch.nn.functional.silu(y) if activation else y


def apply(
    x: Tensor,
    residual: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    layout: Layout,
    activation: Activation,
    kernels: bool,
) -> Tensor:
    """activation((x - mean) * invstd * weight + bias + residual)"""
    if kernels:
        with fallback:
            y = torch.empty_like(x)
            inputs = _inputs(x, residual, statistics, weight, bias)
            _kernels.apply(*inputs, y, layout.sizes, layout.groups, activation)
            return y
    y = _affine(_normalized(x, statistics, layout), residual, weight, bias, layout)
    return _ungrouped(activate(y, activation), x, layout)


def gradient_sums(
    dy: Tensor,
    x: Tensor,
    residual: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    layout: Layout,
    activation: Activation,
    kernels: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The means, then the gradients of those of `residual`, `weight` and `bias` that are given.

    `dy` is laid out as `x` is.
    """
    if kernels:
        with fallback:
            means = statistics.new_empty((layout.sizes[0], 2, layout.groups))
            dresidual = None if residual is None else torch.empty_like(dy)
            dweight = None if weight is None else torch.empty_like(weight)
            dbias = None if bias is None else torch.empty_like(bias)
            inputs = _inputs(x, residual, statistics, weight, bias)
            outputs = means, dresidual, dweight, dbias
            _kernels.gradient_sums(dy, *inputs, *outputs, layout.sizes, layout.groups, activation)
            return means, dresidual, dweight, dbias
    normalized, dims = _normalized(x, statistics, layout), _positions(layout)
    grad = _before_activation(dy, normalized, residual, weight, bias, layout, activation)
    sums = torch.stack([terms.sum(dims, keepdim=True) for terms in (grad, grad * normalized)], 1)
    weighted = sums if weight is None else sums * _per_channel(weight, sums)
    dbias, dweight = sums.sum(0).flatten(1)
    return (
        weighted.sum((3, 4)) * statistics[:, 2:],
        None if residual is None else _ungrouped(grad, dy, layout),
        None if weight is None else dweight.to(weight.dtype),
        None if bias is None else dbias.to(bias.dtype),
    )


def input_gradient(
    dy: Tensor,
    x: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    means: Tensor | None,
    layout: Layout,
    activation: Activation,
    kernels: bool,
) -> Tensor:
    """`means` is None if the statistics did not come from `x`. `dy` is laid out as `x` is."""
    if kernels:
        with fallback:
            dx = torch.empty_like(x)
            inputs = dy, x, statistics, _contiguous(weight), _contiguous(bias), means
            _kernels.input_gradient(*inputs, dx, layout.sizes, layout.groups, activation)
            return dx
    normalized = _normalized(x, statistics, layout)
    dx = _before_activation(dy, normalized, None, weight, bias, layout, activation)
    if weight is not None:
        dx = dx * _per_channel(weight, dx)
    if means is not None:
        dx = dx - _per_group(means, 0) - normalized * _per_group(means, 1)
    return _ungrouped(dx * _per_group(statistics, 1), x, layout)


def _inputs(
    x: Tensor,
    residual: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
) -> tuple[Tensor | None, ...]:
    residual = None if residual is None else laid_out_as(x, residual)
    return x, residual, statistics, _contiguous(weight), _contiguous(bias)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


# The twins work on [batch, groups, channels of a group, length], in float32 or float64.
def _grouped(x: Tensor, layout: Layout) -> Tensor:
    x = x.movedim(layout.axis, 1)
    members = x.shape[1] // max(layout.groups, 1)
    return x.reshape(x.shape[0], layout.groups, members, prod(x.shape[2:])).to(wide_dtype(x))


def _ungrouped(values: Tensor, x: Tensor, layout: Layout) -> Tensor:
    # Always a new tensor. A Function's output cannot be changed in place if it is a view, and
    # torch 2.11 compiles its gradient to zero if it comes from a cast that does nothing.
    values = values.reshape(x.movedim(layout.axis, 1).shape).movedim(1, layout.axis)
    return values.to(x.dtype, copy=True)


def _positions(layout: Layout) -> tuple[int, ...]:
    return (3,) if layout.per_sample else (0, 3)


def _per_group(table: Tensor, row: int) -> Tensor:
    return table[:, row, :, None, None]


def _per_channel(parameter: Tensor, values: Tensor) -> Tensor:
    return parameter.to(values.dtype).reshape(*values.shape[-3:-1], 1)


def _normalized(x: Tensor, statistics: Tensor, layout: Layout) -> Tensor:
    return (_grouped(x, layout) - _per_group(statistics, 0)) * _per_group(statistics, 1)


def _affine(
    y: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, layout: Layout
) -> Tensor:
    if weight is not None:
        y = y * _per_channel(weight, y)
    if bias is not None:
        y = y + _per_channel(bias, y)
    return y if residual is None else y + _grouped(residual, layout).to(y.dtype)


def _before_activation(
    dy: Tensor,
    normalized: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    layout: Layout,
    activation: Activation,
) -> Tensor:
    grad = _grouped(dy, layout).to(normalized.dtype)
    if not activation:
        return grad
    y = _affine(normalized, residual, weight, bias, layout)
    return (
        grad.masked_fill(y <= 0, 0)
        if activation == "relu"
        else torch.ops.aten.silu_backward(grad, y)
    )
