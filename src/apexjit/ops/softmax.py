"""The softmax of attention scores: scaled, and plain, masked or causal.

`softmax` is the differentiable entry point. `forward` and `backward` are the bare passes.
"""

import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from apexjit.ops.blocks import blocks, blockwise, is_worth_cutting, unwatched_on_cpu
from apexjit.ops.dtypes import wide_dtype
from apexjit.ops.gradients import eager_apply, needs_graph, one_per_input
from apexjit.ops.tracing import being_transformed, operator, under_compile
from apexjit.runtime import fallback, use_kernels
from apexjit.runtime.lazy import LazyModule
from apexjit.runtime.replay import replayed

_kernels = LazyModule("apexjit.kernels.softmax")

MASKED_SCORE = -10000.0
(_MASKED_BITS,) = struct.unpack("i", struct.pack("f", MASKED_SCORE))
_FEW_SCORES = 2**13  # one slow operator beats five quick ones below this


def softmax(x: Tensor, mask: Tensor | None, scale: float, causal: bool = False) -> Tensor:
    """The softmax of `x * scale` over the last dimension, with true in `mask` hiding a score."""
    if under_compile():
        return Softmax.apply(x, mask, scale, causal)
    if being_transformed():
        return twin(x, mask, float(scale), causal)
    if needs_graph(x):
        return _apply(x, mask, scale, causal)
    return forward(x, mask, float(scale), causal)


def twin(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """The softmax in torch's own operators, which tracers and transforms can differentiate."""
    _check(x, mask, causal)
    if causal:
        return _triangular(lambda x: hide_future_(_scaled(x, scale)).softmax(-1), x)
    if mask is None:
        return blockwise(lambda x: _scaled(x, scale).softmax(-1), x)
    mask = mask.bool()
    y = blockwise(lambda x, mask: _hide_(_scaled(x, scale), mask).softmax(-1), x, mask)
    # On a CPU, `all` over bytes takes a twentieth of its time over bools.
    visible = mask.byte().all(-1, keepdim=True).logical_not()
    return y * visible if being_transformed() else y.mul_(visible)


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x * scale if x.itemsize >= 4 else x.float().mul_(scale)


def _hide_(scores: Tensor, mask: Tensor) -> Tensor:
    if not unwatched_on_cpu(scores) or scores.itemsize != 4 or scores.numel() < _FEW_SCORES:
        return scores.masked_fill_(mask, MASKED_SCORE)
    # A CPU's `masked_fill_` is not vectorized. Float arithmetic would let a hidden NaN through.
    hidden = mask.byte().int()
    scores.view(torch.int32).bitwise_and_(hidden - 1).add_(hidden, alpha=_MASKED_BITS)
    return scores


def _triangular(function: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
    """As `blockwise`, with zeros above the diagonal, even in a row of NaN.

    A block of queries is given only the keys up to its last query.
    """
    if not is_worth_cutting(x, *others):
        return _tril_(function(x, *others).to(dtype=x.dtype))
    y, keys = torch.empty_like(x, memory_format=torch.contiguous_format), 0
    for block in blocks(y, x, *others):
        keys = keys % x.shape[-1] + block[0].shape[-2]
        target, *inputs = (tensor[..., :keys] for tensor in block)
        target.copy_(function(*inputs))
    return y.tril_()


def _tril_(x: Tensor, diagonal: int = 0) -> Tensor:
    # In place, it would send `vmap` through a loop, with a warning.
    return x.tril(diagonal) if being_transformed() else x.tril_(diagonal)


def hide_future_(scores: Tensor) -> Tensor:
    """`scores`, used up, with each query's later keys at -inf. The queries are the last keys."""
    queries, keys = scores.shape[-2:]
    if queries > keys:
        raise RuntimeError(
            f"Causal attention has {queries} queries but only {keys} keys. Use a padding mask."
        )
    future = torch.full((queries, keys), -torch.inf, dtype=scores.dtype, device=scores.device)
    # On a CPU this takes a sixth of the time of `masked_fill_`.
    return _tril_(scores, keys - queries).add_(future.triu_(keys - queries + 1))


def apex_rows_per_block(keys: int) -> int:
    """How many rows Apex's kernels take at once. Callers fuse only where this divides theirs."""
    for longest in 1, 2, 4, 8, 16:
        if keys <= longest:
            return 256 // longest
    return 8 if keys <= 128 else 4


class Softmax(torch.autograd.Function):
    """Subclasses may take other arguments, if `x` comes first."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
        return forward_and_save(ctx, x, mask, scale, causal)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # The saved output carries a graph, so the twin's second derivatives are right.
        run = _twin_backward if torch.is_grad_enabled() and not is_compiling() else backward
        return one_per_input(ctx, run(grad, ctx.saved_tensors[0], ctx.scale, ctx.causal))


_apply = eager_apply(Softmax)


def forward_and_save(
    ctx: Any, x: Tensor, mask: Tensor | None, scale: float, causal: bool
) -> Tensor:
    ctx.scale, ctx.causal = float(scale), causal
    y = forward(x, mask, float(scale), causal)
    ctx.save_for_backward(y)
    return y


def _check(x: Tensor, mask: Tensor | None, causal: bool) -> None:
    shape = x.shape
    if not x.is_floating_point():
        raise RuntimeError(f"Softmax needs floating-point scores, not {x.dtype}. Use `.float()`.")
    if len(shape) < 2 or (causal and shape[-1] != shape[-2]):
        need = "as many queries as keys" if causal else "a dimension of queries and one of keys"
        raise RuntimeError(f"The scores have shape {list(shape)}, but must end in {need}.")
    if mask is None:
        return
    if mask.dtype not in (torch.bool, torch.uint8):
        raise RuntimeError(
            f"The mask is {mask.dtype}, but must be bool or uint8, and true where a score is "
            "hidden. Pass `mask != 0`."
        )
    if (
        len(shape) != 4
        or mask.ndim not in (2, 4)  # in three, the first could mean batches or heads
        or mask.shape[-1] != shape[-1]
        or any(m != 1 and m != n for m, n in zip(mask.shape, shape[-mask.ndim :], strict=True))
    ):
        raise RuntimeError(
            f"A mask of shape {list(mask.shape)} does not fit scores of shape {list(shape)}. "
            "Scores are [batch, heads, queries, keys], and so is a mask, with 1 for any size but "
            "keys."
        )


def _empty_forward(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    _check(x, mask, causal)
    return torch.empty_like(x, memory_format=torch.contiguous_format)


@replayed
def _launch_forward(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> tuple[Tensor]:
    y = _empty_forward(x, mask, scale, causal)
    if mask is not None:
        mask = (mask if mask.stride(-1) == 1 else mask.contiguous()).view(torch.uint8)
    _kernels.forward(x.contiguous(), mask, y, scale, MASKED_SCORE, causal)
    return (y,)


@operator(
    "softmax_forward(Tensor x, Tensor? mask, float scale, bool causal) -> Tensor",
    fake=_empty_forward,
)
def forward(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    if use_kernels(x) and x.numel():
        with fallback:
            return _launch_forward(x, mask, scale, causal)[0]
    return twin(x, mask, scale, causal).contiguous()


def _check_gradient(grad: Tensor, y: Tensor, causal: bool) -> None:
    _check(y, None, causal)
    if grad.shape != y.shape or grad.dtype != y.dtype:
        raise RuntimeError(
            f"The gradient is {grad.dtype} {list(grad.shape)}, but must be like the softmax's "
            f"output, {y.dtype} {list(y.shape)}."
        )


def _empty_backward(grad: Tensor, y: Tensor, scale: float, causal: bool) -> Tensor:
    _check_gradient(grad, y, causal)
    return torch.empty_like(y, memory_format=torch.contiguous_format)


@replayed
def _launch_backward(grad: Tensor, y: Tensor, scale: float, causal: bool) -> tuple[Tensor]:
    dx = _empty_backward(grad, y, scale, causal)
    _kernels.backward(grad.contiguous(), y.contiguous(), dx, scale, causal)
    return (dx,)


@operator(
    "softmax_backward(Tensor grad, Tensor y, float scale, bool causal) -> Tensor",
    fake=_empty_backward,
)
def backward(grad: Tensor, y: Tensor, scale: float, causal: bool) -> Tensor:
    if use_kernels(y) and y.numel():
        with fallback:
            return _launch_backward(grad, y, scale, causal)[0]
    _check_gradient(grad, y, causal)
    return _twin_backward(grad, y, scale, causal).contiguous()


def _twin_backward(grad: Tensor, y: Tensor, scale: float, causal: bool) -> Tensor:
    wide = wide_dtype(y)

    def gradient(y: Tensor, grad: Tensor) -> Tensor:
        grad = grad.to(dtype=wide, copy=causal)
        if causal:
            grad = _tril_(grad, y.shape[-1] - y.shape[-2])
        y = y.to(dtype=wide).contiguous()  # torch 2.4 assumes so on a CPU, without a check
        return torch._softmax_backward_data(grad, y, -1, wide).mul_(scale)

    return _triangular(gradient, y, grad) if causal else blockwise(gradient, y, grad)
