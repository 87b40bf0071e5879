"""Joins the passes of `channels` into one differentiable norm, over one process or many."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling

from apexjit.ops import channels
from apexjit.ops.channels import Activation, Running
from apexjit.ops.dtypes import wide_dtype
from apexjit.ops.gradients import differentiable_backward, eager_apply, needs_graph, one_per_input
from apexjit.ops.tracing import being_transformed
from apexjit.runtime import use_kernels
from apexjit.runtime.replay import replayed

F = TypeVar("F", bound=Callable[..., Any])
Gradients = tuple[Tensor | None, ...]


class Norm(NamedTuple):
    axis: int  # the dimension that holds the channels
    groups: int | None  # None for batch norm
    eps: float
    activation: Activation
    frozen: bool = False  # use the running statistics instead of the input's


class State(NamedTuple):
    """What batch norm has and group norm lacks."""

    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    momentum: Tensor | float = 0.0
    process_group: Any = None  # None for this process alone


def normalize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    norm: Norm,
    state: State,
) -> Tensor:
    if is_compiling():
        if state.process_group is not None:  # with the same collectives as a rank that is eager
            return ChannelNorm.apply(x, residual, weight, bias, norm, state)
    elif not being_transformed():
        if needs_graph(x, residual, weight, bias):
            return _apply(x, residual, weight, bias, norm, state)
        return forward(x, residual, weight, bias, norm, state, takes_kernels(x))[0]
    return forward(x, residual, weight, bias, norm, state, False)[0]


def takes_kernels(x: Tensor) -> bool:
    return not is_compiling() and use_kernels(x) and x.numel() > 0


def _replayed_on_kernels(function: F) -> F:
    """For a function whose last argument is `kernels`."""
    fast = replayed(function)

    def call(*args: Any) -> Any:
        return fast(*args) if args[-1] else function(*args)

    return cast(F, call)


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    norm: Norm,
    state: State,
    kernels: bool,
) -> tuple[Tensor, Tensor]:
    """The output and the statistics. Without `kernels`, both are differentiable."""
    mean, var, momentum, process_group = state
    parts = None
    if process_group is not None:  # an empty rank sends a count of 0, so the host need not look
        (moments,) = _own_moments(x, norm.axis, kernels)
        gather = _Gather.apply if needs_graph(moments) else _gather
        parts = gather(moments[0], process_group)[None]
    return _forward(x, residual, weight, bias, mean, var, momentum, parts, norm, kernels)


@_replayed_on_kernels
def _own_moments(x: Tensor, axis: int, kernels: bool) -> tuple[Tensor]:
    channels.check(x, axis)
    x, layout = channels.arrange(x, axis)
    parts = channels.partial_moments(x, layout, kernels)
    return (channels.merge_moments(parts, layout.groups, kernels),)


@_replayed_on_kernels
def _forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: Tensor | float,
    parts: Tensor | None,
    norm: Norm,
    kernels: bool,
) -> tuple[Tensor, Tensor]:
    channels.check(x, norm.axis, weight, bias, running_mean, running_var)
    channels.check_alike("The residual z", residual, x)
    x, layout = channels.arrange(x, norm.axis, norm.groups)
    wide, running = wide_dtype(x), None
    if running_mean is not None and running_var is not None:
        running = Running(running_mean, running_var, momentum)
    if norm.frozen and running is not None:
        invstd = (running.var.to(wide) + norm.eps).rsqrt()
        statistics = channels.given_statistics(running.mean, invstd, wide)
    else:
        parts = channels.partial_moments(x, layout, kernels) if parts is None else parts
        statistics = channels.statistics_from(
            parts, layout.groups, norm.eps, wide, running, kernels
        )
    y = channels.apply(x, residual, statistics, weight, bias, layout, norm.activation, kernels)
    return y, statistics


def _sums(
    dy: Tensor,
    x: Tensor,
    residual: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    norm: Norm,
    kernels: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    x, layout = channels.arrange(x, norm.axis, norm.groups)
    inputs = channels.laid_out_as(x, dy), x, residual, statistics, weight, bias
    return channels.gradient_sums(*inputs, layout, norm.activation, kernels)


def _dx(
    dy: Tensor,
    x: Tensor,
    dresidual: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    means: Tensor,
    norm: Norm,
    kernels: bool,
) -> tuple[Tensor]:
    x, layout = channels.arrange(x, norm.axis, norm.groups)
    activation = norm.activation
    if dresidual is not None:  # it has already been through the activation
        dy, activation = dresidual, ""
    inputs = (
        channels.laid_out_as(x, dy),
        x,
        statistics,
        weight,
        bias,
        None if norm.frozen else means,
    )
    return (channels.input_gradient(*inputs, layout, activation, kernels),)


_replayed_sums, _replayed_dx = _replayed_on_kernels(_sums), _replayed_on_kernels(_dx)


@_replayed_on_kernels
def backward(
    dy: Tensor,
    x: Tensor,
    residual: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    norm: Norm,
    kernels: bool,
) -> Gradients:
    """The gradients of `x`, `residual`, `weight` and `bias`, in one process."""
    x = channels.arrange(x, norm.axis)[0]
    dy = channels.laid_out_as(x, dy)  # once for both passes
    means, dresidual, *rest = _sums(dy, x, residual, statistics, weight, bias, norm, kernels)
    return *_dx(dy, x, dresidual, statistics, weight, bias, means, norm, kernels), dresidual, *rest


def forward_and_save(
    ctx: Any,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    norm: Norm,
    state: State,
) -> tuple[Tensor, Tensor]:
    kernels = takes_kernels(x)
    y, statistics = forward(x, residual, weight, bias, norm, state, kernels)
    only_added = residual is not None and not norm.activation
    ctx.settings = norm, state.process_group, only_added, kernels
    ctx.save_for_backward(x, None if only_added else residual, statistics, weight, bias)
    return y, statistics


class ChannelNorm(torch.autograd.Function):
    """Subclasses may take other arguments after the first four."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        norm: Norm,
        state: State,
    ) -> Tensor:
        return forward_and_save(ctx, x, residual, weight, bias, norm, state)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> Gradients:
        x, residual, statistics, weight, bias = ctx.saved_tensors
        saved = x, residual, statistics, weight, bias
        norm, process_group, only_added, kernels = ctx.settings
        if kernels:  # here, since a copy would keep the passes from being replayed
            grad = channels.laid_out_as(x, grad)
        if torch.is_grad_enabled() and not is_compiling():
            dx, dresidual, dweight, dbias = _backward_with_graph(grad, *saved, norm, process_group)
        elif process_group is None:
            dx, dresidual, dweight, dbias = backward(grad, *saved, norm, kernels)
        else:
            means, dresidual, dweight, dbias = _replayed_sums(grad, *saved, norm, kernels)
            dist.all_reduce(means, group=process_group)
            (dx,) = _replayed_dx(grad, x, dresidual, statistics, weight, bias, means, norm, kernels)
        return one_per_input(ctx, dx, grad if only_added else dresidual, dweight, dbias)


_apply = eager_apply(ChannelNorm)


def _backward_with_graph(
    grad: Tensor,
    x: Tensor,
    residual: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    norm: Norm,
    process_group: Any,
) -> list[Tensor | None]:
    def twin(x: Tensor, z: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if not norm.frozen:
            return forward(x, z, weight, bias, norm, State(process_group=process_group), False)[0]
        x, layout = channels.arrange(x, norm.axis)
        return channels.apply(x, z, statistics, weight, bias, layout, norm.activation, False)

    inputs = x, residual, weight, bias
    return differentiable_backward(twin, inputs, grad) if needs_graph(*inputs) else [None] * 4


def _gather(row: Tensor, process_group: Any) -> Tensor:
    rows = row.new_empty((dist.get_world_size(process_group), *row.shape[1:]))
    renamed = hasattr(dist, "all_gather_single")
    (dist.all_gather_single if renamed else dist.all_gather_into_tensor)(rows, row, process_group)
    return rows


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, row: Tensor, process_group: Any) -> Tensor:
        ctx.process_group = process_group
        return _gather(row, process_group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        rank = dist.get_rank(ctx.process_group)
        return _Sum.apply(grad, ctx.process_group)[rank : rank + 1], None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, process_group: Any) -> Tensor:
        ctx.process_group = process_group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=process_group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.process_group), None
