"""Unreduced cross-entropy on logits, with label smoothing.

The passes exchange each row's log-sum-exp in two parts, its largest logit (`peak`) and the rest
(`excess`), since their sum loses the rest when logits are large.

Rows labelled `padding` have no loss or gradient. Any other label that names no class gives NaN,
since raising would make the host wait for the device. With `padding` None, all such labels count
as padding.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from apexjit.ops.blocks import blockwise
from apexjit.ops.dtypes import wide_dtype
from apexjit.ops.gradients import differentiable_backward, one_per_input
from apexjit.ops.tracing import operator
from apexjit.runtime import fallback, use_kernels
from apexjit.runtime.backend import is_exporting
from apexjit.runtime.lazy import LazyModule
from apexjit.runtime.replay import replayed

_kernels = LazyModule("apexjit.kernels.cross_entropy")

_CPU_VECTOR = 16  # along a shorter row, a CPU's softmax is not vectorized


class CrossEntropy(torch.autograd.Function):
    """Subclasses may take other arguments, if `x` comes first."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, labels: Tensor, smoothing: float, padding: int) -> Tensor:
        return forward_and_save(ctx, x, labels, smoothing, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, labels, peak, excess = ctx.saved_tensors
        smoothing, padding = ctx.settings
        if torch.is_grad_enabled() and not is_compiling():
            (dx,) = differentiable_backward(lambda x: _twin(x, labels, *ctx.settings)[0], [x], grad)
        elif peak is None:
            dx = _twin_backward(grad, x, labels, smoothing, padding)
        else:
            dx = backward(grad, x, labels, peak, excess, smoothing, padding)
        return one_per_input(ctx, dx)


def forward_and_save(ctx: Any, x: Tensor, labels: Tensor, smoothing: float, padding: int) -> Tensor:
    ctx.settings = settings = float(smoothing), int(padding)
    # torch's operator ignores a negative smoothing, and refuses one above 1.
    if x.is_cpu and not is_compiling() and not use_kernels(x) and 0 <= smoothing <= 1:
        losses, peak, excess = _native(x, labels, *settings), None, None
    else:
        losses, peak, excess = forward(x, labels, *settings)
    ctx.save_for_backward(x, labels, peak, excess)
    return losses


def _native(x: Tensor, labels: Tensor, smoothing: float, padding: int) -> Tensor:
    """Only for a CPU: elsewhere, torch answers an unknown label by killing the device."""
    _check(x, labels)
    options: Any = {"ignore_index": padding, "label_smoothing": smoothing, "reduction": "none"}
    try:
        return F.cross_entropy(x.to(dtype=wide_dtype(x)), labels.long(), **options)
    except IndexError:
        _reject_unknown(x, labels, padding)
        raise


def _check(x: Tensor, labels: Tensor) -> None:
    if not x.is_floating_point() or labels.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(
            f"Cross-entropy needs floating-point logits and int64 or int32 labels, not {x.dtype} "
            f"and {labels.dtype}."
        )
    if x.ndim != 2 or labels.shape != x.shape[:1] or x.shape[1] == 0:
        raise RuntimeError(
            f"Cross-entropy needs logits of shape [rows, classes] and labels of shape [rows], not "
            f"{list(x.shape)} and {list(labels.shape)}. Flatten any leading dimensions."
        )


def _reject_unknown(x: Tensor, labels: Tensor, padding: int) -> None:
    _check(x, labels)
    classes = x.shape[1]
    unknown = labels[((labels < 0) | (labels >= classes)) & (labels != padding)]
    if len(unknown):
        raise IndexError(
            f"Label {int(unknown[0])} is not one of the {classes} classes. If it marks rows to "
            f"ignore, pass it as padding_idx, which is now {padding}."
        )


def _empty_forward(
    x: Tensor, labels: Tensor, smoothing: float, padding: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    _check(x, labels)
    losses = x.new_empty(x.shape[0], dtype=wide_dtype(x))
    return losses, torch.empty_like(losses), torch.empty_like(losses)


@replayed
def _launch_forward(
    x: Tensor, labels: Tensor, smoothing: float, padding: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    results = _empty_forward(x, labels, smoothing, padding)
    _kernels.forward(x.contiguous(), labels.contiguous(), *results, smoothing, padding)
    return results


@operator(
    "cross_entropy_forward(Tensor x, Tensor labels, float smoothing, int? padding)"
    " -> (Tensor, Tensor, Tensor)",
    fake=_empty_forward,
)
def forward(
    x: Tensor, labels: Tensor, smoothing: float, padding: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, peak and excess. The last two mean nothing where the label is `padding`."""
    if labels.is_cpu and padding is not None and not is_exporting():
        _reject_unknown(x, labels, padding)
    if use_kernels(x):
        with fallback:
            return _launch_forward(x, labels, smoothing, padding)
    return _twin(x, labels, smoothing, padding)


def _classify(labels: Tensor, classes: int, padding: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """Labels that are safe to index with, which were so already, and which rows have a loss."""
    safe = labels.clamp(0, classes - 1).long()
    known = safe == labels
    return safe.unsqueeze(1), known, known if padding is None else labels != padding


def _twin(
    x: Tensor, labels: Tensor, smoothing: float, padding: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    _check(x, labels)
    safe, known, counted = _classify(labels, x.shape[1], padding)
    x = x.to(wide_dtype(x))
    if torch.is_grad_enabled() or is_exporting():  # or an ignored row's NaN reaches its gradient
        x = x if padding is None else x.where(counted[:, None], 0)
    log_p = x.log_softmax(1)
    losses = -log_p.gather(1, safe)[:, 0]
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * log_p.mean(1)
    return losses.where(known, torch.nan).where(counted, 0), x.amax(1), -log_p.amax(1)


def _check_saved(x: Tensor, labels: Tensor, grad: Tensor, peak: Tensor) -> None:
    _check(x, labels)
    if grad.shape != labels.shape or peak.shape != labels.shape:
        raise RuntimeError(
            f"The gradient and the log-sum-exp need one value for each of {len(x)} rows, but have "
            f"shapes {list(grad.shape)} and {list(peak.shape)}."
        )


def _empty_backward(
    grad: Tensor, x: Tensor, labels: Tensor, peak: Tensor, *others: object
) -> Tensor:
    _check_saved(x, labels, grad, peak)
    return torch.empty_like(x, memory_format=torch.contiguous_format)


@replayed
def _launch_backward(
    grad: Tensor, x: Tensor, labels: Tensor, peak: Tensor, excess: Tensor | None, *settings: object
) -> tuple[Tensor]:
    dx = _empty_backward(grad, x, labels, peak)
    inputs = x.contiguous(), labels.contiguous(), peak.contiguous()
    _kernels.backward(grad, *inputs, excess, dx, *settings)
    return (dx,)


@operator(
    "cross_entropy_backward(Tensor grad, Tensor x, Tensor labels, Tensor peak, Tensor? excess,"
    " float smoothing, int? padding) -> Tensor",
    fake=_empty_backward,
)
def backward(
    grad: Tensor,
    x: Tensor,
    labels: Tensor,
    peak: Tensor,
    excess: Tensor | None,
    smoothing: float,
    padding: int | None,
) -> Tensor:
    """The logits' gradient. With `excess` None, `peak` is the whole log-sum-exp."""
    if use_kernels(x):
        with fallback:
            return _launch_backward(grad, x, labels, peak, excess, smoothing, padding)[0]
    _check_saved(x, labels, grad, peak)
    return _twin_backward(grad, x, labels, smoothing, padding)


def _twin_backward(
    grad: Tensor, x: Tensor, labels: Tensor, smoothing: float, padding: int | None
) -> Tensor:
    safe, known, counted = _classify(labels, x.shape[1], padding)
    slopes = grad.where(known, torch.nan).unsqueeze(1)
    gradient = partial(_gradient, smoothing)  # whose only temporaries come from widening
    dx = blockwise(gradient, x, safe, slopes) if x.itemsize < 4 else gradient(x, safe, slopes)
    dx = dx.contiguous()
    if not dx.is_cpu:
        return dx.masked_fill_(~counted[:, None], 0)
    # Here finding the rows costs no wait, and a mask costs as much as the softmax.
    return dx if counted.all() else dx.index_fill_(0, (~counted).nonzero()[:, 0], 0)


def _gradient(smoothing: float, x: Tensor, labels: Tensor, grad: Tensor) -> Tensor:
    x, classes = x.to(dtype=wide_dtype(x)), x.shape[1]
    # One pass, where using the statistics would take three.
    dx = x.T.softmax(0).T if x.is_cpu and classes < _CPU_VECTOR else x.softmax(1)
    if smoothing:
        dx -= smoothing / classes
    return dx.scatter_add_(1, labels, dx.new_full(labels.shape, smoothing - 1)).mul_(grad)
