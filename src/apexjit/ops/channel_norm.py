"""Joins the passes of `channels` into one differentiable norm, over one process or many."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling

from apexjit.ops import channels
from apexjit.ops.channels import Activation, Layout, Running
from apexjit.ops.gradients import differentiable_backward, needs_graph, one_per_input
from apexjit.ops.tracing import being_transformed
from apexjit.runtime import use_kernels


class Settings(NamedTuple):
    layout: Layout
    eps: float
    activation: Activation
    running: Running | None = None  # to update
    frozen: Tensor | None = None  # statistics to use in place of the input's
    process_group: Any = None  # None for this process alone


def normalize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    settings: Settings,
) -> Tensor:
    if is_compiling() or being_transformed():
        return forward(x, residual, weight, bias, settings, False)[0]
    if needs_graph(x, residual, weight, bias):
        return ChannelNorm.apply(x, residual, weight, bias, settings)
    return forward(x, residual, weight, bias, settings, takes_kernels(x))[0]


def takes_kernels(x: Tensor) -> bool:
    return not is_compiling() and use_kernels(x) and x.numel() > 0


def statistics_of(x: Tensor, settings: Settings, kernels: bool) -> Tensor:
    layout, eps, _, running, frozen, process_group = settings
    if frozen is not None:
        return frozen
    parts = channels.partial_moments(x, layout, kernels)
    if process_group is not None:  # an empty rank sends a count of 0, so the host need not look
        parts = channels.merge_moments(parts, layout.groups, kernels)
        gather = _Gather.apply if needs_graph(parts) else _gather
        parts = gather(parts[0], process_group)[None]
    wide = channels.wide_dtype(x)
    return channels.statistics_from(parts, layout.groups, eps, wide, running, kernels)


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    settings: Settings,
    kernels: bool,
) -> tuple[Tensor, Tensor]:
    """The output and the statistics. Without `kernels`, both are differentiable."""
    statistics = statistics_of(x, settings, kernels)
    how = settings.layout, settings.activation, kernels
    return channels.apply(x, residual, statistics, weight, bias, *how), statistics


def backward(
    dy: Tensor,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    settings: Settings,
    needs_dx: bool = True,
) -> tuple[Tensor | None, ...]:
    """The gradients of `x`, `residual`, `weight` and `bias`; the last two are this rank's share."""
    layout, _, activation, _, frozen, process_group = settings
    dy, kernels = channels.laid_out_as(x, dy), takes_kernels(x)
    saved = statistics, weight, bias
    means, dresidual, dweight, dbias = channels.gradient_sums(
        dy, x, residual, *saved, layout, activation, kernels
    )
    if process_group is not None:  # even without `needs_dx`, since another rank may need its own
        dist.all_reduce(means, group=process_group)
    dx = None
    if needs_dx:
        if dresidual is not None:  # it has already been through the activation
            dy, activation = channels.laid_out_as(x, dresidual), ""
        centring = means if frozen is None else None
        dx = channels.input_gradient(dy, x, *saved, centring, layout, activation, kernels)
    return dx, dresidual, dweight, dbias


def forward_and_save(
    ctx: Any,
    x: Tensor,
    dense: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    settings: Settings,
) -> tuple[Tensor, Tensor]:
    y, statistics = forward(dense, residual, weight, bias, settings, takes_kernels(x))
    ctx.settings, ctx.copied = settings, dense is not x
    ctx.adds_residual = residual is not None and not settings.activation
    ctx.save_for_backward(x, None if ctx.adds_residual else residual, weight, bias, statistics)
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
        settings: Settings,
    ) -> Tensor:
        return forward_and_save(ctx, x, x, residual, weight, bias, settings)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        x, residual, weight, bias, statistics = ctx.saved_tensors
        settings = ctx.settings
        if ctx.copied:
            x = channels.arrange(x, settings.layout.axis)[0]
        inputs = x, residual, weight, bias
        if not torch.is_grad_enabled() or is_compiling():
            dx, dresidual, *rest = backward(
                grad, *inputs, statistics, settings, ctx.needs_input_grad[0]
            )
        else:

            def twin(*inputs: Any) -> Tensor:
                return forward(*inputs, settings._replace(running=None), False)[0]  # type: ignore[call-arg]

            dx, dresidual, *rest = differentiable_backward(twin, inputs, grad)
        return one_per_input(ctx, dx, grad if ctx.adds_residual else dresidual, *rest)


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
