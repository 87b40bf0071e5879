"""Adds a linear layer's weight gradient to a running total, with no rounding in between."""

from math import prod

import torch
from torch import Tensor

from apexjit.ops.dense import as_rows
from apexjit.ops.dense_layer import blocks_of_rows
from apexjit.ops.tracing import operator
from apexjit.runtime import fallback, kernels_forced, use_kernels
from apexjit.runtime.lazy import LazyModule

_kernels = LazyModule("apexjit.kernels.weight_gradient")

# From 2.8, torch can ask cuBLAS for the float32 product of 16-bit matrices.
_TORCH_WIDENS = hasattr(torch.ops.aten.addmm, "dtype_out")


def _check(x: Tensor, dy: Tensor, total: Tensor) -> None:
    if not (x.dim() and dy.dim()) or prod(x.shape[:-1]) != prod(dy.shape[:-1]):
        raise RuntimeError(
            f"The input and the output's gradient must have as many rows as each other, but their "
            f"shapes are {list(x.shape)} and {list(dy.shape)}."
        )
    if total.shape != (shape := (dy.shape[-1], x.shape[-1])):
        raise RuntimeError(
            f"The weight's gradient must have the shape {list(shape)}, not {list(total.shape)}."
        )
    if not x.is_floating_point() or x.dtype != dy.dtype:
        raise RuntimeError(
            f"The input and the output's gradient must share a floating-point dtype, but they are "
            f"{x.dtype} and {dy.dtype}."
        )
    if total.dtype != x.dtype and (total.dtype != torch.float32 or x.element_size() != 2):
        raise RuntimeError(
            f"The weight's gradient is {total.dtype}, but the input is {x.dtype}. Give it the "
            "input's dtype, or float32 for 16-bit input."
        )


@operator("accumulate_weight_gradient(Tensor x, Tensor dy, Tensor(a!) total) -> ()", fake=_check)
def accumulate(x: Tensor, dy: Tensor, total: Tensor) -> None:
    """`total += dy.T @ x`, over all the leading dimensions of `x` and `dy`."""
    _check(x, dy, total)
    x, dy = as_rows(x), as_rows(dy)
    if total.dtype != x.dtype and x.numel() and dy.numel():
        if x.is_cuda and _TORCH_WIDENS and not kernels_forced():
            for block, inputs in blocks_of_rows(dy, x):
                torch.addmm(total, block.t(), inputs, out_dtype=total.dtype, out=total)
            return
        if use_kernels(x):
            with fallback:
                dense_total = total.contiguous()
                _kernels.accumulate(x.contiguous(), dy.contiguous(), dense_total)
                total.copy_(dense_total)  # free if they are one tensor, yet autograd sees a write
                return
    for block, inputs in blocks_of_rows(dy, x):
        total.addmm_(block.t().to(total.dtype), inputs.to(total.dtype))
