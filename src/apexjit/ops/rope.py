"""Rotary position embedding, in four layouts.

Each entry point checks its own layout and hands a `Rotation` to `rotate`. The map is linear, so its
backward is the same operator, transposed, and can be differentiated any number of times.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from apexjit.ops.blocks import blockwise
from apexjit.ops.dtypes import wide_dtype
from apexjit.ops.gradients import eager_apply, needs_graph, one_per_input
from apexjit.ops.tracing import being_transformed, operator, under_compile
from apexjit.runtime import fallback, use_kernels
from apexjit.runtime.backend import is_exporting
from apexjit.runtime.lazy import LazyModule
from apexjit.runtime.replay import replayed

_kernels = LazyModule("apexjit.kernels.rope")


class Rotation(NamedTuple):
    table: Tensor  # cosines, or angles if there are no sines; for an image, those of its rows
    sin: Tensor | None = None
    across_cos: Tensor | None = None  # of an image's columns
    across_sin: Tensor | None = None
    starts: Tensor | None = None  # of packed sequences
    image_width: int = 0
    batch_major: bool = False  # store [steps, batch, ...] as [batch, steps, ...]


def for_sequences(x: Tensor, table: Tensor, sin: Tensor | None, batch_major: bool) -> Rotation:
    """For `x` of shape [steps, batch, heads, width]."""
    _check_input(x, 4, "[sequence, batch, heads, width]")
    _check_table(x, table, sin)
    if table.shape[0] != x.shape[0]:
        raise RuntimeError(
            f"The table has {table.shape[0]} positions and the input {x.shape[0]}. Slice the table "
            "to the input's positions."
        )
    return Rotation(table, sin, None, None, None, 0, bool(batch_major))


def for_packed(x: Tensor, starts: Tensor, angles: Tensor) -> Rotation:
    """For `x` of shape [tokens, heads, width], with a sequence between each two of `starts`."""
    _check_input(x, 3, "[tokens, heads, width]")
    _check_table(x, angles, None)
    if starts.ndim != 1 or starts.shape[0] == 0 or starts.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(
            "cu_seqlens must be an int32 or int64 vector of the sequences' starts and the last "
            f"one's end, not {starts.dtype} of shape {list(starts.shape)}."
        )
    return Rotation(angles, None, None, None, starts, 0, False)


def for_images(
    x: Tensor, height: int, width: int, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor
) -> Rotation:
    """For `x` of shape [batch, height * width, heads, channels]."""
    _check_input(x, 4, "[batch, height * width, heads, channels]")
    if x.shape[1] != height * width or x.shape[3] % 4:
        raise RuntimeError(
            f"The input has shape {list(x.shape)}, but needs {height} * {width} pixels in its "
            "second dimension and a multiple of 4 channels in its last."
        )
    for cos, sin, side in (cos_h, sin_h, height), (cos_w, sin_w, width):
        shape = cos.shape
        if len(shape) != 4 or shape != (1, shape[1], 1, x.shape[3] // 2) or shape[1] < side:
            raise RuntimeError(
                f"A table has shape {list(shape)}, not [1, {side} or more, 1, {x.shape[3] // 2}]."
            )
        _check_pair(cos, sin)
    return Rotation(cos_h, sin_h, cos_w, sin_w, None, width, False)


def _check_input(x: Tensor, rank: int, layout: str) -> None:
    if x.ndim != rank or not x.is_floating_point():
        raise RuntimeError(
            f"The input must be floating-point, of shape {layout}, not {x.dtype} {list(x.shape)}."
        )


def _check_table(x: Tensor, table: Tensor, sin: Tensor | None) -> None:
    shape = table.shape
    if len(shape) != 4 or shape[1] != 1 or shape[2] != 1 or shape[3] % 2 or shape[3] > x.shape[-1]:
        raise RuntimeError(
            f"The table has shape {list(shape)}, not [positions, 1, 1, channels] with an even "
            f"number of channels up to the input's {x.shape[-1]}."
        )
    if sin is not None:
        _check_pair(table, sin)
    elif table.dtype not in (torch.float32, torch.float64):
        raise RuntimeError(
            f"The angles are {table.dtype}, which cannot tell far positions apart. Compute them in "
            "float32."
        )


def _check_pair(cos: Tensor, sin: Tensor) -> None:
    if cos.shape != sin.shape or not (cos.is_floating_point() and sin.is_floating_point()):
        raise RuntimeError(
            f"cos and sin must be floating-point and of one shape, not {cos.dtype} "
            f"{list(cos.shape)} and {sin.dtype} {list(sin.shape)}."
        )


def _check_lengths(starts: Tensor, tokens: int, positions: int) -> None:
    lengths = starts.diff()
    if starts[0] < 0 or starts[-1] > tokens or (lengths < 0).any():
        raise RuntimeError(f"cu_seqlens must rise from 0 to at most {tokens} tokens: {starts}.")
    if (lengths > positions).any():
        raise RuntimeError(
            f"A sequence has {int(lengths.max())} tokens, but the table only {positions} "
            "positions. Pass a longer table."
        )


def rotate(x: Tensor, rotation: Rotation, transposed: bool = False) -> Tensor:
    """The differentiable entry point. The tables get no gradient."""
    if under_compile():
        return Rotate.apply(x, rotation, transposed)
    if being_transformed():
        return _twin(x, rotation, transposed)
    if needs_graph(x, *rotation[:4]):
        return _apply(x, rotation, transposed)
    return forward(x, *rotation, transposed)


class Rotate(torch.autograd.Function):
    """Subclasses may take other arguments, if `x` comes first."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rotation: Rotation, transposed: bool) -> Tensor:
        return forward_and_save(ctx, x, rotation, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        fields = *ctx.saved_tensors, *ctx.layout
        if torch.is_grad_enabled() and not is_compiling():
            return one_per_input(ctx, rotate(grad, Rotation(*fields), not ctx.transposed))
        return one_per_input(ctx, forward(grad, *fields, not ctx.transposed))  # type: ignore[call-arg]


_apply = eager_apply(Rotate)


def forward_and_save(ctx: Any, x: Tensor, rotation: Rotation, transposed: bool = False) -> Tensor:
    ctx.save_for_backward(*tuple(rotation)[:5])  # torch 2.7 cannot compile a NamedTuple's slice
    ctx.layout, ctx.transposed = (rotation.image_width, rotation.batch_major), transposed
    return forward(x, *rotation, transposed)


def _empty_like(x: Tensor, batch_major: bool) -> Tensor:
    if batch_major:
        steps, _, heads, width = x.shape
        strides = heads * width, steps * heads * width, width, 1
        return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device)
    return torch.empty_like(x, memory_format=torch.contiguous_format)


@replayed
def _launch(x: Tensor, *arguments: Any) -> tuple[Tensor]:
    *tensors, image_width, batch_major, transposed = arguments
    y = _empty_like(x, batch_major)
    tensors = [None if tensor is None else tensor.contiguous() for tensor in tensors]
    x = x if x.stride(-1) == 1 else x.contiguous()
    _kernels.rotate(x, y, *tensors, image_width, transposed)
    return (y,)


@operator(
    "rope(Tensor x, Tensor table, Tensor? sin, Tensor? across_cos, Tensor? across_sin,"
    " Tensor? starts, SymInt image_width, bool batch_major, bool transposed) -> Tensor",
    fake=lambda x, *others: _empty_like(x, batch_major=others[-2]),
)
def forward(
    x: Tensor,
    table: Tensor,
    sin: Tensor | None,
    across_cos: Tensor | None,
    across_sin: Tensor | None,
    starts: Tensor | None,
    image_width: int,
    batch_major: bool,
    transposed: bool,
) -> Tensor:
    """The bare pass, for `x` and the fields of its `Rotation`."""
    if starts is not None and starts.is_cpu and not is_exporting():
        _check_lengths(starts, x.shape[0], table.shape[0])
        starts = starts.to(x.device)
    fields = table, sin, across_cos, across_sin, starts, image_width, batch_major
    if use_kernels(x) and x.numel() and table.numel():
        with fallback:
            return _launch(x, *fields, transposed)[0]
    return _twin(x, Rotation(*fields), transposed)


def _twin(x: Tensor, rotation: Rotation, transposed: bool) -> Tensor:
    table, sin, across_cos, across_sin, starts, image_width, batch_major = rotation
    y, rotated = _empty_like(x, batch_major), table.shape[-1]
    if across_cos is not None:
        assert sin is not None and across_sin is not None
        pixel = torch.arange(x.shape[1], device=x.device)
        down, across = pixel // image_width, pixel % image_width
        _turn(x, y, 0, table[:, down], sin[:, down], transposed)
        _turn(x, y, rotated, across_cos[:, across], across_sin[:, across], transposed)
        return y
    if rotated < x.shape[-1]:
        y[..., rotated:] = x[..., rotated:]
    if starts is None:
        _turn(x, y, 0, table, sin, transposed)
        return y
    token, starts = torch.arange(x.shape[0], device=x.device), starts.to(x.device, torch.int64)
    position = token - starts[torch.searchsorted(starts.contiguous(), token, right=True) - 1]
    placed = (position >= 0) & (position < table.shape[0]) & (token < starts[-1])
    if table.shape[0]:
        _turn(x, y, 0, table[position * placed, 0], None, transposed)
    return y.where(placed[:, None, None], x).contiguous()


def _turn(
    x: Tensor, y: Tensor, start: int, table: Tensor, sin: Tensor | None, transposed: bool
) -> None:
    """Rotate as many channels as the table has, from `start` on, into `y`."""
    if (width := table.shape[-1]) < x.shape[-1]:
        x, y = x.narrow(-1, start, width), y.narrow(-1, start, width)
    tables = table.detach(), None if sin is None else sin.detach()
    blockwise(partial(_turned, transposed), x, *tables, out=y)


def _turned(transposed: bool, x: Tensor, table: Tensor, sin: Tensor | None) -> Tensor:
    wide, half = wide_dtype(x), table.shape[-1] // 2
    if sin is None:
        table = table.to(dtype=torch.promote_types(wide, table.dtype))
        table, sin = table.cos(), table.sin()
    x, cos, sin = x.to(dtype=wide), table.to(dtype=wide), sin.to(dtype=wide)
    x1, x2 = x.split_with_sizes((half, half), -1)
    sin1, sin2 = sin.split_with_sizes((half, half), -1)
    sin1, sin2, sign = (sin2, sin1, -1) if transposed else (sin1, sin2, 1)
    turned = x * cos
    turned[..., :half].addcmul_(x2, sin1, value=-sign)
    turned[..., half:].addcmul_(x1, sin2, value=sign)
    return turned
