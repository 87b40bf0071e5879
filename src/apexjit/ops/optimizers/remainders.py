"""Adam on float32 weights that are kept as a bfloat16 parameter and a signed 16-bit remainder.

The weight's bits, read as an integer, are the parameter's shifted left by 16, plus the remainder.
So the parameter is the weight rounded to nearest, and no bit is lost.
"""

from typing import Any

import torch
from torch import Tensor

from apexjit.ops.lists import Scalar, Tensors, as_scalar
from apexjit.ops.optimizers import updates
from apexjit.ops.optimizers.adam import advance_moments
from apexjit.ops.optimizers.updates import Decay, Moments
from apexjit.runtime.batches import Batch
from apexjit.runtime.lazy import LazyModule
from apexjit.runtime.walker import ListOp

_kernels = LazyModule("apexjit.kernels.remainders")


def join(rounded: Tensor, remainder: Tensor) -> Tensor:
    # A weight that somebody set to zero would, with a negative remainder, read as NaN.
    remainder = remainder.where((rounded != 0) | (remainder > 0), 0)
    return (rounded.float().view(torch.int32) + remainder).view(torch.float32)


def split(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The rounded weight, still in float32, and the remainder."""
    # A GPU's NaN has every low bit set, and would round to zero.
    bits = weight.masked_fill(weight.isnan(), torch.nan).view(torch.int32)
    rounded = (bits + 0x8000).bitwise_and_(-0x10000)
    return rounded.view(torch.float32), bits.sub_(rounded).short()


def adam(
    grads: Tensors,
    params: Tensors,
    new_params: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    remainders: Tensors,
    *,
    lr: Scalar,
    moments: Moments,
    decay: Decay,
    grad_scale: Scalar | None = None,
) -> None:
    """`params` is only read, unless `new_params` is the same list."""
    for name, tensors, dtype in (
        ("parameters", (*params, *new_params), torch.bfloat16),
        ("remainders", remainders, torch.int16),
    ):
        if others := {tensor.dtype for tensor in tensors} - {dtype}:
            raise RuntimeError(f"The {name} must be {dtype}, not {others.pop()}.")
    tensor_lists = grads, params, new_params, exp_avgs, exp_avg_sqs, remainders
    _ADAM(tensor_lists, as_scalar(lr), as_scalar(grad_scale), *decay, *moments)


def _twin(
    batch: Batch,
    grads: list[Tensor],
    params: list[Tensor],
    new_params: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    remainders: list[Tensor],
    lr: Scalar,
    grad_scale: Scalar | None,
    l2: float,
    decoupled: float,
    *moments: Any,
) -> None:
    weights = list(map(join, params, remainders))
    grads = updates.decayed(updates.scaled(grads, grad_scale), weights, l2)
    factor, spreads = advance_moments(grads, exp_avgs, exp_avg_sqs, Moments(*moments))
    updates.shrink_(weights, lr, decoupled)
    updates.descend_(weights, lr * factor, exp_avgs, spreads)
    for weight, *targets in zip(weights, new_params, remainders, strict=True):
        for target, half in zip(targets, split(weight), strict=True):
            target.copy_(half)


_ADAM = ListOp(lambda: _kernels.adam_with_remainders, _twin, writes=[2, 3, 4, 5], raw=[5])
