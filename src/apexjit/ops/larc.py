"""Layer-wise adaptive rate control over lists of tensors."""

import torch
from torch import Tensor

from apexjit.ops.lists import Scalar, Tensors, as_scalar, squared_norms
from apexjit.runtime.batches import Batch
from apexjit.runtime.lazy import LazyModule
from apexjit.runtime.walker import ListOp, PerTensor

_kernels = LazyModule("apexjit.kernels.larc")


def larc(
    grads: Tensors, params: Tensors, trust: float, decay: float, eps: float, lr: Scalar | None
) -> None:
    """Add each gradient's decay, then multiply by its rate or, given `lr`, min(rate / lr, 1)."""
    squares = PerTensor(squared_norms(grads)), PerTensor(squared_norms(params))
    numbers = float(trust), float(decay), float(eps), as_scalar(lr)
    _LARC((grads, params if decay else None), *squares, *numbers)


def _twin(
    batch: Batch,
    grads: list[Tensor],
    params: list[Tensor] | None,
    grad_squares: Tensor,
    param_squares: Tensor,
    trust: float,
    decay: float,
    eps: float,
    lr: Scalar | None,
) -> None:
    grad_norms, param_norms = grad_squares.sqrt(), param_squares.sqrt()
    rates = trust * param_norms / (grad_norms + decay * param_norms + eps)
    if lr is not None:
        rates = (rates / lr).clamp_(max=1)
    adapts = (grad_norms != 0) & (param_norms != 0)
    if params is not None:
        torch._foreach_addcmul_(grads, params, adapts.to(rates.dtype).unbind(), decay)
    torch._foreach_mul_(grads, rates.where(adapts, 1).unbind())


_LARC = ListOp(lambda: _kernels.larc, _twin, writes=[0])
