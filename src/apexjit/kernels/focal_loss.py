"""Sigmoid focal loss. One kernel gives the loss, its derivative, or both.

At the label's class the loss of a logit x is that of -x at any other, apart from its weight.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from apexjit.kernels.softmax import exp
from apexjit.runtime.kernel import ceil_div, kernel, multiprocessors, power_of_two_above

_BLOCK, _WARPS, _PROGRAMS_PER_SM = 2048, 4, 64


@triton.jit
def _log1p(x):
    """For x in [0, 1], to 2e-7 of the result. `log(1 + x)` is slower, and loses a small x."""
    high = ((-0.00833649754 * x + 0.0433708499) * x - 0.106677904) * x + 0.176754933
    return ((((high * x - 0.244704696) * x + 0.332711867) * x - 0.499971261) * x + 0.999999775) * x


@triton.jit
def _lanes_below(lane):
    return (1 << tl.minimum(tl.maximum(lane, 0), 8)) - 1


@triton.jit
def _lanes(labels_ptr, mask, start, real_classes, IGNORED: tl.constexpr):
    """Bits for the lanes that count and the lane that is positive, if class 0 is at `start`."""
    label = tl.load(labels_ptr, mask, other=IGNORED)
    counted = _lanes_below(start + real_classes) - _lanes_below(start)
    lane = tl.where((label >= 0) & (label < real_classes), start + label.to(tl.int32), -1)
    return tl.where(label == IGNORED, 0, counted), _lanes_below(lane + 1) - _lanes_below(lane)


@triton.jit
def _vectors(
    x_ptr, labels_ptr, dx_ptr, first, end, classes, real_classes, alpha, gamma, smoothing, factor,
    IGNORED: tl.constexpr, LENGTH: tl.constexpr, STRADDLE: tl.constexpr,
):  # fmt: skip
    """The losses of the vectors at offsets `first`, each within one row or, if `STRADDLE`, two."""
    lane, inside = tl.arange(0, LENGTH)[None, :], first < end
    x = tl.load(x_ptr + first[:, None] + lane, inside[:, None]).to(tl.float32)
    labels_ptr, start = labels_ptr + first // classes, -(first % classes).to(tl.int32)
    counted, positive = _lanes(labels_ptr, inside, start, real_classes, IGNORED)
    if STRADDLE:
        start += classes
        reaches = inside & (start < LENGTH)
        next_counted, next_positive = _lanes(labels_ptr + 1, reaches, start, real_classes, IGNORED)
        counted, positive = counted | next_counted, positive | next_positive
    counted, positive = (counted[:, None] & 1 << lane) != 0, (positive[:, None] & 1 << lane) != 0

    # A class may be masked with -inf, which times a zero smoothing or gamma would be NaN.
    z = tl.maximum(tl.where(positive, -x, x), -1e30, tl.PropagateNan.ALL)
    softplus_tail = _log1p(exp(-tl.abs(z)))
    log_p = tl.minimum(z, 0.0) - softplus_tail
    entropy = tl.maximum(z, 0.0) + softplus_tail - 0.5 * smoothing * z
    focus = tl.exp2(gamma * 1.4426950408889634 * log_p)
    if dx_ptr is not None:
        p = exp(log_p)
        slope = focus * ((gamma - gamma * p) * entropy + (p - 0.5 * smoothing))
        dx = tl.where(positive, -alpha * factor, (1 - alpha) * factor) * slope
        tl.store(dx_ptr + first[:, None] + lane, tl.where(counted, dx, 0.0), inside[:, None])
    loss = tl.where(positive, alpha, 1 - alpha) * focus * entropy
    return tl.sum(tl.where(counted, loss, 0.0), 1)


@kernel(counters=["size", "real_classes"])
def _focal(
    x_ptr, labels_ptr, sums_ptr, dx_ptr, grad_ptr, positives_ptr, size, classes, real_classes,
    alpha, gamma, smoothing,
    IGNORED: tl.constexpr, BLOCK: tl.constexpr, LENGTH: tl.constexpr, STRADDLE: tl.constexpr,
):  # fmt: skip
    """Walks the logits as a flat list of aligned vectors, whatever the length of a row."""
    factor = 1.0
    if grad_ptr is not None:
        factor = tl.load(grad_ptr).to(tl.float32) / tl.load(positives_ptr).to(tl.float32)
    whole, totals = size // LENGTH * LENGTH, tl.zeros([BLOCK // LENGTH], tl.float32)
    for block in range(tl.program_id(0), (size - 1) // BLOCK + 1, tl.num_programs(0)):
        first = block * BLOCK + tl.arange(0, BLOCK // LENGTH).to(size.dtype) * LENGTH
        totals += _vectors(
            x_ptr, labels_ptr, dx_ptr, first, whole, classes, real_classes,
            alpha, gamma, smoothing, factor, IGNORED, LENGTH, STRADDLE,
        )  # fmt: skip
    total = tl.sum(totals)
    if STRADDLE:  # noqa: SIM102 (only this test is decided at compile time)
        if tl.program_id(0) == 0:  # takes what is left after the last whole vector
            rest = _vectors(
                x_ptr, labels_ptr, dx_ptr, whole + tl.arange(0, LENGTH), size, classes,
                real_classes, alpha, gamma, smoothing, factor, IGNORED, 1, False,
            )  # fmt: skip
            total += tl.sum(rest)
    if sums_ptr is not None:
        tl.store(sums_ptr + tl.program_id(0), total)


@kernel(counters=["count"])
def _finish(sums_ptr, positives_ptr, loss_ptr, count, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.load(sums_ptr + at, at < count, other=0.0)
    tl.store(loss_ptr, tl.sum(total) / tl.load(positives_ptr).to(tl.float32))


def focal_loss(
    x: Tensor,
    labels: Tensor,
    positives: Tensor,
    grad: Tensor | None,
    loss: Tensor | None,
    dx: Tensor | None,
    ignored: int,
    *settings: float,
) -> None:
    """Fill `loss` and `dx`, where given. Without `grad`, `dx` is not divided by `positives`.

    `settings` are the number of real classes, alpha, gamma and smoothing. Tensors are contiguous.
    """
    classes = x.shape[-1]
    length = min(power_of_two_above(classes + 1) // 2, 16 // x.element_size())
    programs = min(ceil_div(x.numel(), _BLOCK), multiprocessors(x.device) * _PROGRAMS_PER_SM)
    sums = None if loss is None else x.new_empty(programs, dtype=torch.float32)
    _focal(
        (programs,), x, labels, sums, dx, grad, positives, x.numel(), classes, *settings,
        IGNORED=ignored, BLOCK=_BLOCK, LENGTH=length, STRADDLE=classes % length > 0,
        num_warps=_WARPS,
    )  # fmt: skip
    if loss is not None:
        _finish((1,), sums, positives, loss, programs, BLOCK=4096, num_warps=8)
