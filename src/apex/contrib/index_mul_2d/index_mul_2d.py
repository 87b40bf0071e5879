"""A gather and a product in one pass."""

from torch import Tensor

from apexjit.ops import index_mul

IndexMul2d_ = index_mul.Product
IndexMul2dBackward_ = index_mul.Gradients


def index_mul_2d(in1: Tensor, in2: Tensor, idx1: Tensor) -> Tensor:
    """`in1[idx1] * in2`, for `in1` [entries, width], `in2` [rows, width] and `idx1` [rows]."""
    return index_mul.multiply(in1, in2, idx1)


def index_mul_2d_backward(
    in1: Tensor, in2: Tensor, idx1: Tensor, grad_out: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `in1` and `in2`, themselves differentiable."""
    return IndexMul2dBackward_.apply(in1, in2, idx1, grad_out)
