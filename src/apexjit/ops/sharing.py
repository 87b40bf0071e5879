"""Finds the gradients of parameters, and parts those that share memory."""

from collections.abc import Collection, Iterable, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor

from apexjit.runtime.operands import Operand, overlap

_grad = attrgetter("grad")


def gradients(params: Iterable[Tensor]) -> list[Any]:
    return list(map(_grad, params))


def are_tensors(grads: Sequence[Tensor | None]) -> Iterable[bool]:
    return map(is_not, grads, repeat(None))


def present_gradients(params: Iterable[Tensor]) -> Operand:
    grads = gradients(params)
    complete = all(are_tensors(grads))
    return Operand(grads if complete else compress(grads, are_tensors(grads)), "the gradients")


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
