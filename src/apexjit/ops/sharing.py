"""Gradients that share memory, which an update in place would change more than once."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from apexjit.runtime.operands import overlap


@torch._disable_dynamo
def separate(params: Collection[Tensor]) -> None:
    """Give memory of their own to gradients that share it, so that none is written twice.

    Autograd leaves them so after a sum of views, such as `a[None] + b[None]`.
    """
    grads = [grad for p in params if type(grad := p.grad) is Tensor and not grad.is_sparse]
    if not overlap(grads):
        return
    dense, end = set(grads), 0
    pairs: list[Any] = [(param, param.grad) for param in params if param.grad in dense]
    for param, grad in sorted(pairs, key=lambda pair: pair[1].data_ptr()):
        if grad.data_ptr() < end:
            param.grad = grad.clone()
        else:
            end = grad.data_ptr() + grad.nbytes
