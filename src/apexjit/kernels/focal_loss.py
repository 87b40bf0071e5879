"""Sigmoid focal loss. One kernel gives the loss, its derivative, or both.

At the label's class the loss of a logit x is that of -x at any other, apart from its weight.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from apexjit.kernels.softmax import exp
from apexjit.runtime.kernel import ceil_div, kernel, multiprocessors

_BLOCK, _WARPS, _PROGRAMS_PER_SM = 2048, 4, 16


@triton.jit
def _log1p(x):
    """For x in [0, 1], to 2e-7 of the result. `log(1 + x)` is slower, and loses a small x."""
    high = ((-0.00833649754 * x + 0.0433708499) * x - 0.106677904) * x + 0.176754933
    return ((((high * x - 0.244704696) * x + 0.332711867) * x - 0.499971261) * x + 0.999999775) * x


@kernel(counters=["vectors", "real_classes"])
def _focal(
    x_ptr, labels_ptr, sums_ptr, dx_ptr, grad_ptr, positives_ptr, vectors, classes, real_classes,
    alpha, gamma, smoothing, IGNORED: tl.constexpr, VECTORS: tl.constexpr, LENGTH: tl.constexpr,
):  # fmt: skip
    """Walks the logits as a flat list of short vectors, each of which lies within one row."""
    per_row, lane = classes // LENGTH, tl.arange(0, LENGTH)[None, :]
    factor = 1.0
    if grad_ptr is not None:
        factor = tl.load(grad_ptr).to(tl.float32) / tl.load(positives_ptr).to(tl.float32)
    total = tl.zeros([VECTORS, 1], tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(vectors, VECTORS), tl.num_programs(0)):
        vector = block * VECTORS + tl.arange(0, VECTORS)[:, None].to(vectors.dtype)
        at, inside = vector.to(tl.int64) * LENGTH + lane, vector < vectors
        x = tl.load(x_ptr + at, inside).to(tl.float32)
        label = tl.load(labels_ptr + vector // per_row, inside, other=IGNORED)
        first = (vector % per_row * LENGTH).to(tl.int32)
        counted = lane < tl.where(label == IGNORED, 0, real_classes - first)
        positive = (
            lane == tl.where((label >= 0) & (label < classes), label, -1).to(tl.int32) - first
        )

        z = tl.where(positive, -x, x)
        softplus_tail = _log1p(exp(-tl.abs(z)))
        log_p = tl.minimum(z, 0.0) - softplus_tail
        entropy = tl.maximum(z, 0.0) + softplus_tail - 0.5 * smoothing * z
        focus = exp(gamma * log_p)
        if sums_ptr is not None:
            loss = tl.where(positive, alpha, 1 - alpha) * focus * entropy
            total += tl.sum(tl.where(counted, loss, 0.0), 1)[:, None]
        if dx_ptr is not None:
            p = exp(log_p)
            slope = focus * (gamma * (1 - p) * entropy + (p - 0.5 * smoothing))
            dx = tl.where(positive, -alpha * factor, (1 - alpha) * factor) * slope
            tl.store(dx_ptr + at, tl.where(counted, dx, 0.0), inside)
    if sums_ptr is not None:
        tl.store(sums_ptr + tl.program_id(0), tl.sum(total))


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
    length = min(classes & -classes, 16 // x.element_size())
    programs = min(ceil_div(x.numel(), _BLOCK), multiprocessors(x.device) * _PROGRAMS_PER_SM)
    sums = None if loss is None else x.new_empty(programs, dtype=torch.float32)
    _focal(
        (programs,), x, labels, sums, dx, grad, positives, x.numel() // length, classes, *settings,
        IGNORED=ignored, VECTORS=_BLOCK // length, LENGTH=length, num_warps=_WARPS,
    )  # fmt: skip
    if loss is not None:
        _finish((1,), sums, positives, loss, programs, BLOCK=4096, num_warps=8)
