"""Sigmoid focal loss over class logits, summed and divided by the number of positives.

Backward computes the derivative afresh from the logits. Saving it instead would cost a pass over
memory, and in float16 most of it would underflow before a loss scale could lift it.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from apexjit.ops.blocks import blocks, blockwise
from apexjit.ops.dtypes import wide_dtype
from apexjit.ops.gradients import differentiable_backward, eager_apply, needs_graph, one_per_input
from apexjit.ops.tracing import being_transformed, operator, under_compile
from apexjit.runtime import fallback, use_kernels
from apexjit.runtime.lazy import LazyModule
from apexjit.runtime.replay import replayed

_kernels = LazyModule("apexjit.kernels.focal_loss")

IGNORED = -2  # the label of a row with no loss; other negative labels mean background
_LOWEST_LOGIT = -1e30  # stands for a mask's -inf, which times a weight of zero would be NaN


class Settings(NamedTuple):
    real_classes: int  # the rest are padding
    alpha: float
    gamma: float
    smoothing: float


def settings(real_classes: int, alpha: float, gamma: float, smoothing: float) -> Settings:
    return Settings(int(real_classes), float(alpha), float(gamma), float(smoothing))


def focal_loss(x: Tensor, labels: Tensor, positives: Tensor, settings: Settings) -> Tensor:
    """The differentiable entry point. Only `x` gets a gradient."""
    if under_compile():
        return FocalLoss.apply(x, labels, positives, settings)
    if being_transformed():
        return _twin(x, labels, positives, settings)
    if needs_graph(x):
        return _apply(x, labels, positives, settings)
    return forward(x, labels, positives, *settings, False)[0]


class FocalLoss(torch.autograd.Function):
    """Subclasses may take other arguments, if `x` comes first."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, labels: Tensor, positives: Tensor, settings: Settings
    ) -> Tensor:
        return forward_and_save(ctx, x, labels, positives, settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, labels, positives = ctx.saved_tensors
        if not torch.is_grad_enabled() or is_compiling():
            return one_per_input(ctx, backward(x, labels, positives, grad, *ctx.settings))

        def run(x: Tensor) -> Tensor:
            return _twin(x, labels, positives, Settings(*ctx.settings))

        return one_per_input(ctx, *differentiable_backward(run, [x], grad))


_apply = eager_apply(FocalLoss)


def forward_and_save(
    ctx: Any, x: Tensor, labels: Tensor, positives: Tensor, settings: Settings
) -> Tensor:
    ctx.settings = tuple(settings)
    ctx.save_for_backward(x, labels, positives)
    return forward(x, labels, positives, *settings, False)[0]


def scale_derivative(grad: Tensor, derivative: Tensor, positives: Tensor) -> Tensor:
    """The logits' gradient, from the derivative that `forward` gives."""
    # With a dimension the factor stays float32, where a scalar would be rounded to 16 bits.
    return torch.mul(derivative, _factor(grad, positives)[None], out=torch.empty_like(derivative))


def _factor(grad: Tensor, positives: Tensor) -> Tensor:
    return (grad.reshape(()).float() / positives.reshape(())).float()


def _check(x: Tensor, labels: Tensor, positives: Tensor, real_classes: int) -> None:
    if not x.is_floating_point() or labels.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(
            f"Focal loss needs floating-point logits and int64 or int32 labels, not {x.dtype} and "
            f"{labels.dtype}."
        )
    if x.ndim == 0 or labels.shape != x.shape[:-1]:
        raise RuntimeError(
            f"The logits have shape {list(x.shape)}, so the labels need {list(x.shape[:-1])}, not "
            f"{list(labels.shape)}."
        )
    if not 0 < real_classes <= x.shape[-1]:
        raise RuntimeError(
            f"num_real_classes is {real_classes}, but must be from 1 to the {x.shape[-1]} classes "
            "of the logits."
        )
    if positives.numel() != 1:
        raise RuntimeError(f"The number of positives has shape {list(positives.shape)}. Sum it.")


def _empty_forward(
    x: Tensor, labels: Tensor, positives: Tensor, real_classes: int, *others: object
) -> tuple[Tensor, Tensor | None]:
    _check(x, labels, positives, real_classes)
    return x.new_empty((), dtype=torch.float32), _empty_backward(x) if others[-1] else None


@replayed
def _launch_forward(
    x: Tensor, labels: Tensor, positives: Tensor, *settings: Any
) -> tuple[Tensor, Tensor | None]:
    results = _empty_forward(x, labels, positives, *settings)
    inputs = x.contiguous(), labels.contiguous(), positives
    _kernels.focal_loss(*inputs, None, *results, IGNORED, *settings[:-1])
    return results


@operator(
    "focal_loss_forward(Tensor x, Tensor labels, Tensor positives, SymInt real_classes,"
    " float alpha, float gamma, float smoothing, bool derivative) -> (Tensor, Tensor)",
    fake=_empty_forward,
)
def forward(
    x: Tensor,
    labels: Tensor,
    positives: Tensor,
    real_classes: int,
    alpha: float,
    gamma: float,
    smoothing: float,
    derivative: bool,
) -> tuple[Tensor, Tensor | None]:
    """The loss, and if asked its derivative before the division."""
    settings = Settings(real_classes, alpha, gamma, smoothing)
    if use_kernels(x) and x.numel():
        with fallback:
            return _launch_forward(x, labels, positives, *settings, derivative)
    loss = _twin(x, labels, positives, settings)
    return loss, _twin_derivative(x, labels, 1.0, settings) if derivative else None


def _empty_backward(x: Tensor, *others: object) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


@replayed
def _launch_backward(
    x: Tensor, labels: Tensor, positives: Tensor, grad: Tensor, *settings: Any
) -> tuple[Tensor]:
    dx, inputs = _empty_backward(x), (x.contiguous(), labels.contiguous(), positives)
    _kernels.focal_loss(*inputs, grad, None, dx, IGNORED, *settings)
    return (dx,)


@operator(
    "focal_loss_backward(Tensor x, Tensor labels, Tensor positives, Tensor grad,"
    " SymInt real_classes, float alpha, float gamma, float smoothing) -> Tensor",
    fake=_empty_backward,
)
def backward(x: Tensor, labels: Tensor, positives: Tensor, grad: Tensor, *settings: Any) -> Tensor:
    """The logits' gradient, for arguments that `forward` has accepted."""
    if use_kernels(x) and x.numel():
        with fallback:
            return _launch_backward(x, labels, positives, grad, *settings)[0]
    return _twin_derivative(x, labels, _factor(grad, positives), Settings(*settings))


def _elements(x: Tensor, labels: Tensor, settings: Settings, sign: int) -> tuple[Tensor, ...]:
    """Each element's chance of the wrong answer, cross-entropy, and weight.

    `x` holds real classes only, and `labels` is a column. The weight at a label's class is
    multiplied by `sign`.
    """
    classes, alpha, gamma, smoothing = settings
    at, ignored = labels.clamp(0, classes - 1), labels == IGNORED
    z, background = x.to(dtype=wide_dtype(x)).masked_fill(ignored, 0), at != labels
    labelled = z.gather(-1, at)
    z = z.scatter(-1, at, labelled.where(background, -labelled))
    wrong = z.sigmoid().clamp(min=torch.finfo(z.dtype).tiny)  # a root has no derivative at zero
    entropy = F.softplus(z, threshold=40)
    if smoothing:
        z = z.clamp(min=_LOWEST_LOGIT)
        entropy = entropy.sub(z, alpha=smoothing / 2)
        focus = (gamma * F.logsigmoid(z)).exp()  # this entropy would magnify the clamp on `wrong`
    else:
        focus = wrong**gamma
    usual = torch.full_like(labelled, 1 - alpha).masked_fill(ignored, 0)
    weight = usual.expand_as(z).scatter(-1, at, usual.where(background, sign * alpha))
    return wrong, entropy, weight * focus


def _real(x: Tensor, settings: Settings) -> Tensor:
    return x if x.shape[-1] == settings.real_classes else x[..., : settings.real_classes]


def _twin(x: Tensor, labels: Tensor, positives: Tensor, settings: Settings) -> Tensor:
    _check(x, labels, positives, settings.real_classes)
    sums = []
    for block in blocks(_real(x, settings), labels.long().unsqueeze(-1)):
        _, entropy, weight = _elements(block[0], block[1], settings, 1)
        sums.append((weight * entropy).sum())
    total = sums[0] if len(sums) == 1 else torch.stack(sums).sum()
    return (total / positives.detach().reshape(())).float()


def _twin_derivative(
    x: Tensor, labels: Tensor, factor: Tensor | float, settings: Settings
) -> Tensor:
    def slopes(x: Tensor, labels: Tensor) -> Tensor:
        wrong, entropy, weight = _elements(x, labels, settings, -1)
        slope = entropy.mul_(1 - wrong).mul_(settings.gamma).add_(wrong)
        if settings.smoothing:
            slope -= settings.smoothing / 2
        return slope.mul_(weight).mul_(factor)

    dx = x.new_zeros(x.shape)
    blockwise(slopes, _real(x, settings), labels.long().unsqueeze(-1), out=_real(dx, settings))
    return dx
