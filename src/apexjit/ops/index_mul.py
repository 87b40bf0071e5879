"""`table[index] * factor` for matrices, differentiable any number of times.

Indices mean what they do in torch: negative ones count from the end, and one out of range is an
IndexError on a CPU and a device-side assertion on a GPU.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from apexjit.ops.blocks import blocks, unwatched_on_cpu
from apexjit.ops.dtypes import wide_dtype
from apexjit.ops.gradients import eager_apply, needs_graph
from apexjit.ops.tracing import being_transformed
from apexjit.runtime import fallback, use_kernels
from apexjit.runtime.lazy import LazyModule
from apexjit.runtime.replay import replayed

_kernels = LazyModule("apexjit.kernels.index_mul")

# Below this size torch's indexing costs a CPU less than our Python, and keeps to one thread.
_NATIVE_CPU_ELEMENTS = 2**13


def multiply(table: Tensor, factor: Tensor, index: Tensor) -> Tensor:
    if is_compiling() or being_transformed() or _torch_serves(factor):
        check(table, factor, index)
        return (_gather(_widened(table), index) * factor).to(dtype=factor.dtype)
    if needs_graph(table, factor):
        return _apply_product(table, factor, index)
    return forward(table, factor, index)


def _torch_serves(factor: Tensor) -> bool:
    # For 16-bit tensors, autograd would have the whole product widened. Our passes do not.
    if factor.is_cpu and factor.itemsize == 2 and factor.numel() >= _NATIVE_CPU_ELEMENTS:
        return False
    return not use_kernels(factor)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, in1: Tensor, in2: Tensor, idx1: Tensor) -> Tensor:
        ctx.save_for_backward(in1, in2, idx1)
        return forward(in1, in2, idx1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, factor, index = ctx.saved_tensors
        if not ctx.needs_input_grad[0]:
            return None, multiply(table, grad, index), None
        if torch.is_grad_enabled() and not is_compiling():
            return *Gradients.apply(table, factor, index, grad), None
        return *backward(grad, table, factor, index, ctx.needs_input_grad[1]), None


_apply_product = eager_apply(Product)


class Gradients(torch.autograd.Function):
    """The gradients of the table and the factor, as a differentiable function."""

    @staticmethod
    def forward(ctx: Any, in1: Tensor, in2: Tensor, idx1: Tensor, grad_out: Tensor) -> Any:
        ctx.save_for_backward(in1, in2, idx1, grad_out)
        return backward(grad_out, in1, in2, idx1)

    @staticmethod
    def backward(ctx: Any, ddtable: Tensor, ddfactor: Tensor) -> tuple[Tensor | None, ...]:
        table, factor, index, grad = ctx.saved_tensors
        dtable, dfactor, dgrad = second_backward(ddtable, ddfactor, table, factor, index, grad)
        return dtable, dfactor, None, dgrad


def second_backward(
    ddtable: Tensor, ddfactor: Tensor, table: Tensor, factor: Tensor, index: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The product is linear in each input, so its own two passes give its second derivatives."""
    dtable, dfactor = Gradients.apply(ddtable, ddfactor, index, grad)
    return dtable, dfactor, multiply(ddtable, factor, index) + multiply(table, ddfactor, index)


def check(table: Tensor, factor: Tensor, index: Tensor) -> None:
    if table.dim() != 2 or index.dim() != 1 or factor.shape != (index.shape[0], table.shape[1]):
        raise RuntimeError(
            "index_mul_2d needs the shapes [entries, width], [rows, width] and [rows], but got "
            f"{list(table.shape)}, {list(factor.shape)} and {list(index.shape)}."
        )
    if table.dtype != factor.dtype or not table.dtype.is_floating_point:
        raise RuntimeError(
            f"in1 and in2 must share a floating-point dtype, but they are {table.dtype} and "
            f"{factor.dtype}. Convert one with `.to(dtype)`."
        )
    if index.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"idx1 must be int64 or int32, not {index.dtype}. Use `.long()`.")
    if index.shape[0] and not table.shape[0]:
        raise IndexError("in1 has no rows, so every index is out of bounds.")


def check_like(name: str, tensor: Tensor, model: Tensor) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (model.shape, model.dtype, model.device):
        raise RuntimeError(
            f"{name} must be {model.dtype} {list(model.shape)} on {model.device}, but it is "
            f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}."
        )


def _takes_kernels(factor: Tensor) -> bool:
    return not is_compiling() and use_kernels(factor) and factor.numel() > 0


def forward(table: Tensor, factor: Tensor, index: Tensor) -> Tensor:
    if _takes_kernels(factor):
        with fallback:
            return _launch_forward(factor, table, index)[0]
    check(table, factor, index)
    return _product(table, factor, index.to(table.device))


@replayed
def _launch_forward(factor: Tensor, table: Tensor, index: Tensor) -> tuple[Tensor]:
    check(table, factor, index)
    y = factor.new_empty(factor.shape)
    _kernels.forward(*map(Tensor.contiguous, (table, factor, index.to(table.device))), y)
    return (y,)


@replayed
def _launch_backward(
    grad: Tensor, table: Tensor, factor: Tensor, index: Tensor, wants_factor: bool
) -> tuple[Tensor, Tensor | None]:
    _check_backward(grad, table, factor, index)
    dtable = table.new_empty(table.shape)
    dfactor = factor.new_empty(factor.shape) if wants_factor else None
    inputs = map(Tensor.contiguous, (grad, table, factor, index.to(table.device)))
    _kernels.backward(*inputs, dtable, dfactor)
    return dtable, dfactor


def _check_backward(grad: Tensor, table: Tensor, factor: Tensor, index: Tensor) -> None:
    check(table, factor, index)
    check_like("The output's gradient", grad, factor)


def backward(
    grad: Tensor, table: Tensor, factor: Tensor, index: Tensor, wants_factor: bool = True
) -> tuple[Tensor, Tensor | None]:
    """The table's gradient, summed in float32 or wider, and with `wants_factor` the factor's."""
    if _takes_kernels(factor):
        with fallback:
            return _launch_backward(grad, table, factor, index, wants_factor)
    _check_backward(grad, table, factor, index)
    index = index.to(table.device)
    # First, since a bad index gives an IndexError here and a RuntimeError in `index_add_`.
    dfactor = _product(table, grad, index) if wants_factor else None
    if unwatched_on_cpu(factor, grad):  # where `index_put` adds in any order, and slowly
        dtable = table.new_zeros(table.shape, dtype=wide_dtype(table))
        for factors, grads, rows in blocks(factor, grad, _wrapped(index, table)[:, None]):
            dtable.index_add_(0, rows[:, 0], _widened(grads) * factors)
    else:
        # Under torch 2.11's compiler, a result that was written in place or "converted" to its own
        # dtype loses its gradient.
        terms = _widened(grad) * factor
        dtable = terms.new_zeros(table.shape).index_put((index,), terms, accumulate=True)
    return dtable if dtable.dtype == table.dtype else dtable.to(table.dtype), dfactor


def _product(table: Tensor, factor: Tensor, index: Tensor) -> Tensor:
    rows = _gather(table, index)
    return rows.mul_(factor) if unwatched_on_cpu(rows, factor) else rows * factor


def _gather(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, but on a CPU faster, and with a gradient that repeats there too."""
    # Inductor would wrap an index that is still negative a second time.
    if is_compiling() or table.is_cuda or index.shape[0] * table.shape[1] < _NATIVE_CPU_ELEMENTS:
        return table[index]
    return table.index_select(0, _wrapped(index, table))


def _wrapped(index: Tensor, table: Tensor) -> Tensor:
    return index.add(index < 0, alpha=table.shape[0]).to(table.device)


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.itemsize >= 4 else tensor.float()
