"""Apex's compiled module for `in1[idx1] * in2`.

Each function writes into its leading arguments, and adds to `grad_in1`. Apex has one of each for
float32 and for float16; here either takes any dtype.
"""

import torch
from torch import Tensor

from apexjit.ops import index_mul


def _check_like(model: Tensor, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        index_mul.check_like(name, tensor, model)


@torch.no_grad()
def float_forward(out: Tensor, in1: Tensor, in2: Tensor, idx1: Tensor, /) -> None:
    _check_like(in2, out=out)
    out.copy_(index_mul.forward(in1, in2, idx1))


@torch.no_grad()
def float_backward(
    grad_in1: Tensor, grad_in2: Tensor, grad_out: Tensor, in1: Tensor, in2: Tensor, idx1: Tensor, /
) -> None:
    _check_like(in1, grad_in1=grad_in1)
    _check_like(in2, grad_in2=grad_in2)
    dtable, dfactor = index_mul.Gradients.apply(in1, in2, idx1, grad_out)
    grad_in1.add_(dtable)
    grad_in2.copy_(dfactor)


@torch.no_grad()
def float_backward_backward(
    grad_grad_out: Tensor,
    grad_in1: Tensor,
    grad_in2: Tensor,
    grad_out: Tensor,
    grad_grad_in1: Tensor,
    grad_grad_in2: Tensor,
    in1: Tensor,
    in2: Tensor,
    idx1: Tensor,
    /,
) -> None:
    _check_like(in1, grad_in1=grad_in1, grad_grad_in1=grad_grad_in1)
    _check_like(in2, grad_grad_out=grad_grad_out, grad_in2=grad_in2, grad_grad_in2=grad_grad_in2)
    dtable, dfactor, dgrad = index_mul.second_backward(
        grad_grad_in1, grad_grad_in2, in1, in2, idx1, grad_out
    )
    grad_in1.add_(dtable)
    grad_in2.copy_(dfactor)
    grad_grad_out.copy_(dgrad)


half_forward = float_forward
half_backward = float_backward
half_backward_backward = float_backward_backward
