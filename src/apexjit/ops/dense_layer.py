"""The two passes of one dense layer over a matrix of rows. `dense` joins them into a chain."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from apexjit.ops.tracing import being_transformed
from apexjit.runtime import cublas, fallback, use_kernels
from apexjit.runtime.lazy import LazyModule

_kernels = LazyModule("apexjit.kernels.dense")

Activation = Literal["none", "relu", "sigmoid", "gelu"]  # GELU in its tanh form

# cuBLAS 13.0 can lose the last rows from a sum over a matrix of more than 2^31 elements.
_MOST_ELEMENTS_TO_SUM = 2**30


class Means(NamedTuple):
    """What a pass may use besides torch's operators."""

    kernels: bool = False
    cublas: bool = False  # directly
    tf32: bool = False


def means_for(x: Tensor) -> Means:
    if is_compiling() or not use_kernels(x) or being_transformed():
        return Means()
    return Means(True, x.is_cuda, x.dtype is torch.float32 and cublas.allows_tf32())


def activate(z: Tensor, activation: Activation) -> Tensor:
    """Differentiable. May overwrite `z`, except for GELU, whose gradient needs it."""
    if activation == "none":
        return z
    if activation == "gelu":
        return F.gelu(z, approximate="tanh")
    if is_compiling():  # torch 2.11 drops the gradient of a Function that ends in place
        return z.relu() if activation == "relu" else z.sigmoid()
    return z.relu_() if activation == "relu" else z.sigmoid_()


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
    keep: bool,
    means: Means,
    out: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """The output, and with `keep` GELU's input. The product goes into `out`, if it is given."""
    rough_gelu = activation == "gelu" and not keep and x.is_cuda and x.itemsize == 2
    if activation in ("none", "relu") or rough_gelu:
        return _product(x, weight.t(), means, bias, activation, out), None
    z = _product(x, weight.t(), means, bias, "none", out)
    kept = z if keep and activation == "gelu" else None
    if means.kernels:
        with fallback:
            return _fused_activation(z, activation, kept is None), kept
    return activate(z, activation), kept


def _fused_activation(z: Tensor, activation: Activation, in_place: bool) -> Tensor:
    """No faster than torch's, but it can be replayed."""
    y = z if in_place else torch.empty_like(z)
    _kernels.activate(z, y, activation)
    return y


def _product(
    a: Tensor,
    b: Tensor,
    means: Means,
    bias: Tensor | None = None,
    activation: Activation = "none",
    out: Tensor | None = None,
) -> Tensor:
    """`activation(a @ b + bias)`, for an activation that cuBLASLt can apply as it writes."""
    if means.cublas and out is None:
        y = cublas.product(a, b, bias, activation, means.tf32)
        if y is not None:
            return y
    if bias is None:
        return activate(torch.mm(a, b, out=out), activation)
    # torch forgets to activate if there is nothing to multiply.
    if activation == "none" or is_compiling() or not b.numel():
        return activate(torch.addmm(bias, a, b, out=out), activation)
    return torch._addmm_activation(bias, a, b, use_gelu=activation == "gelu", out=out)


def input_gradient(dz: Tensor, weight: Tensor, means: Means) -> Tensor:
    return _product(dz, weight, means)


def weight_gradient(dz: Tensor, x: Tensor, means: Means) -> Tensor:
    products = [_product(block.t(), inputs, means) for block, inputs in blocks_of_rows(dz, x)]
    return products[0] if len(products) == 1 else torch.stack(products).sum(0)


def blocks_of_rows(dy: Tensor, x: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Pairs whose products `dy.T @ x` add up to the whole one, and which cuBLAS gets right."""
    if dy.numel() <= _MOST_ELEMENTS_TO_SUM and x.numel() <= _MOST_ELEMENTS_TO_SUM:
        return [(dy, x)]
    rows = max(1, _MOST_ELEMENTS_TO_SUM // max(dy.shape[1], x.shape[1]))
    return list(zip(dy.split(rows), x.split(rows), strict=True))


def before_activation(
    dy: Tensor,
    kept: Tensor | None,
    activation: Activation,
    has_bias: bool,
    may_overwrite: bool,
    means: Means,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the activation's input and, with `has_bias`, of the bias.

    `kept` is GELU's input, another activation's output, or None if there is no activation.
    """
    if means.kernels and (kept is not None or has_bias):
        with fallback:
            return _fused_before_activation(dy, kept, activation, has_bias, may_overwrite)
    if activation == "relu":
        dy = torch.ops.aten.threshold_backward(dy, kept, 0)
    elif activation == "sigmoid":
        dy = torch.ops.aten.sigmoid_backward(dy, kept)
    elif activation == "gelu":
        dy = torch.ops.aten.gelu_backward(dy, kept, approximate="tanh")
    return dy, dy.sum(0) if has_bias else None


def _fused_before_activation(
    dy: Tensor, kept: Tensor | None, activation: Activation, has_bias: bool, may_overwrite: bool
) -> tuple[Tensor, Tensor | None]:
    dy, kept = dy.contiguous(), None if kept is None else kept.contiguous()
    dz = dy if may_overwrite or kept is None else torch.empty_like(dy)
    dbias = dy.new_empty(dy.shape[1]) if has_bias else None
    _kernels.backward(dy, kept, dz, dbias, activation)
    return dz, dbias
