"""Apex's compiled module for layer norm and RMS norm. Nothing here records an autograd graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apexjit.ops import norm

Shape = Sequence[int]


@torch.no_grad()
def _forward(
    x: Tensor, shape: Shape, gamma: Any, beta: Any, epsilon: float, rms: bool, mixed: bool = False
) -> list[Tensor]:
    dtype = norm.output_dtype(x, gamma, rms, mixed)
    results = norm.forward(x, shape, gamma, beta, float(epsilon), rms, dtype, True)
    return [result for result in results if result is not None]


@torch.no_grad()
def _backward(dout: Tensor, kept: Tensor, *saved: Any) -> list[Tensor]:
    saved += kept.dtype, True
    gradients = norm.backward(dout, kept, *saved)
    return [gradient for gradient in gradients if gradient is not None]


def forward(x: Tensor, shape: Shape, epsilon: float, /) -> list[Tensor]:
    return _forward(x, shape, None, None, epsilon, rms=False)


def forward_affine(
    x: Tensor, shape: Shape, gamma: Tensor, beta: Tensor, epsilon: float, /
) -> list[Tensor]:
    return _forward(x, shape, gamma, beta, epsilon, rms=False)


def forward_affine_mixed_dtypes(
    x: Tensor, shape: Shape, gamma: Tensor, beta: Tensor, epsilon: float, /
) -> list[Tensor]:
    return _forward(x, shape, gamma, beta, epsilon, rms=False, mixed=True)


def rms_forward(x: Tensor, shape: Shape, epsilon: float, /) -> list[Tensor]:
    return _forward(x, shape, None, None, epsilon, rms=True)


def rms_forward_affine(x: Tensor, shape: Shape, gamma: Tensor, epsilon: float, /) -> list[Tensor]:
    return _forward(x, shape, gamma, None, epsilon, rms=True)


def rms_forward_affine_mixed_dtypes(
    x: Tensor, shape: Shape, gamma: Tensor, epsilon: float, /
) -> list[Tensor]:
    return _forward(x, shape, gamma, None, epsilon, rms=True, mixed=True)


def backward(
    dout: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    kept: Tensor,
    shape: Shape,
    epsilon: float,
    memory_efficient: bool = False,
    /,
) -> Tensor:
    (dx,) = _backward(dout, kept, mean, invvar, shape, None, None, epsilon, False, memory_efficient)
    return dx


def backward_affine(
    dout: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    kept: Tensor,
    shape: Shape,
    gamma: Tensor,
    beta: Tensor,
    epsilon: float,
    memory_efficient: bool = False,
    /,
) -> list[Tensor]:
    return _backward(dout, kept, mean, invvar, shape, gamma, beta, epsilon, False, memory_efficient)


def rms_backward(
    dout: Tensor,
    invvar: Tensor,
    kept: Tensor,
    shape: Shape,
    epsilon: float,
    memory_efficient: bool = False,
    /,
) -> Tensor:
    (dx,) = _backward(dout, kept, None, invvar, shape, None, None, epsilon, True, memory_efficient)
    return dx


def rms_backward_affine(
    dout: Tensor,
    invvar: Tensor,
    kept: Tensor,
    shape: Shape,
    gamma: Tensor,
    epsilon: float,
    memory_efficient: bool = False,
    /,
) -> list[Tensor]:
    return _backward(dout, kept, None, invvar, shape, gamma, None, epsilon, True, memory_efficient)
