"""Apex's compiled module for the unmasked softmax. Nothing here records an autograd graph."""

from torch import Tensor

from apexjit.ops import softmax


def forward(x: Tensor, scale: float, /) -> Tensor:
    return softmax.forward(x.detach(), None, float(scale), False)


def backward(grad: Tensor, y: Tensor, scale: float, /) -> Tensor:
    return softmax.backward(grad.detach(), y.detach(), float(scale), False)
