"""Layer norm and RMS norm: one forward and one backward kernel, with compile-time flags.

A program holds whole rows in registers, so each tensor crosses the memory bus once. Rows too wide
for that are cut into tiles, after a first kernel has taken the sums along them.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from apexjit.kernels.columns import sum_columns
from apexjit.runtime.kernel import ceil_div, kernel, multiprocessors, power_of_two_above

_WIDEST_FORWARD, _WIDEST_BACKWARD, _TILE = 32768, 16384, 4096


@triton.jit
def _read(pointer, at, mask):
    return tl.load(pointer + at, mask, other=0.0).to(tl.float32)


@kernel
def _row_statistics(x_ptr, mean_ptr, invvar_ptr, width, eps, COLS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * width
    mean = 0.0
    if mean_ptr is not None:
        total = tl.zeros([COLS], tl.float32)
        for start in range(0, width, COLS):
            col = start + tl.arange(0, COLS)
            total += _read(x_ptr, col, col < width)
        mean = tl.sum(total) / width
        tl.store(mean_ptr + row, mean)
    squares = tl.zeros([COLS], tl.float32)
    for start in range(0, width, COLS):
        col = start + tl.arange(0, COLS)
        centred = tl.where(col < width, _read(x_ptr, col, col < width) - mean, 0.0)
        squares += centred * centred
    tl.store(invvar_ptr + row, tl.rsqrt(tl.sum(squares) / width + eps))


@kernel(counters=["rows", "tiles"])
def _forward(
    x_ptr, weight_ptr, bias_ptr, y_ptr, mean_ptr, invvar_ptr, rows, width, tiles, eps,
    RMS: tl.constexpr, TILED: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    program, col = tl.program_id(0), tl.arange(0, COLS)[None, :]
    if TILED:
        program, col = program // tiles, program % tiles * COLS + col
    row = program.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    at, mask = row * width + col, (row < rows) & (col < width)
    x = _read(x_ptr, at, mask)
    if TILED:
        if not RMS:
            x -= _read(mean_ptr, row, row < rows)
        invvar = _read(invvar_ptr, row, row < rows)
    else:
        if not RMS:
            mean = tl.sum(x, 1)[:, None] / width
            x = tl.where(mask, x - mean, 0.0)
            if mean_ptr is not None:
                tl.store(mean_ptr + row, mean, row < rows)
        invvar = tl.rsqrt(tl.sum(x * x, 1)[:, None] / width + eps)
        if invvar_ptr is not None:
            tl.store(invvar_ptr + row, invvar, row < rows)
    y = x * invvar
    if weight_ptr is not None:
        y *= _read(weight_ptr, col, col < width)
    if bias_ptr is not None:
        y += _read(bias_ptr, col, col < width)
    tl.store(y_ptr + at, y, mask)


@triton.jit
def _backward_inputs(
    dy_ptr, kept_ptr, mean_ptr, invvar_ptr, weight_ptr, bias_ptr, row, col, rows, width, floor,
    LEAN: tl.constexpr, POLICY: tl.constexpr,
):  # fmt: skip
    """The gradient, the gradient times the weight, the normalized input and the rows' invvar."""
    at, mask = row * width + col, (row < rows) & (col < width)
    dy = tl.load(dy_ptr + at, mask, other=0.0, eviction_policy=POLICY).to(tl.float32)
    normalized = tl.load(kept_ptr + at, mask, other=0.0, eviction_policy=POLICY).to(tl.float32)
    invvar = _read(invvar_ptr, row, row < rows)
    weighted = dy
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + col, col < width, other=0.0).to(tl.float32)
        weighted = dy * weight
    if LEAN:
        if bias_ptr is not None:
            normalized -= _read(bias_ptr, col, col < width)
        if weight_ptr is not None:
            normalized /= tl.where(weight < 0, -1.0, 1.0) * tl.maximum(tl.abs(weight), floor)
            bound = tl.sqrt(width + 0.0)
            normalized = tl.minimum(tl.maximum(normalized, -bound), bound)
    else:
        if mean_ptr is not None:
            normalized -= _read(mean_ptr, row, row < rows)
        normalized *= invvar
    return dy, weighted, normalized, invvar


@kernel(counters=["rows"])
def _row_moments(
    dy_ptr, kept_ptr, mean_ptr, invvar_ptr, weight_ptr, bias_ptr, moments_ptr, rows, width, floor,
    LEAN: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    along, total = tl.zeros([COLS], tl.float32), tl.zeros([COLS], tl.float32)
    for start in range(0, width, COLS):
        _, weighted, normalized, _ = _backward_inputs(
            dy_ptr, kept_ptr, mean_ptr, invvar_ptr, weight_ptr, bias_ptr,
            row, start + tl.arange(0, COLS), rows, width, floor, LEAN, "",
        )  # fmt: skip
        along += weighted * normalized
        total += weighted
    tl.store(moments_ptr + 2 * row, tl.sum(along))
    tl.store(moments_ptr + 2 * row + 1, tl.sum(total))


@triton.jit
def _prefetch(pointer, row, col, rows, width, COLS: tl.constexpr):
    STEP: tl.constexpr = 1024 // pointer.dtype.element_ty.primitive_bitwidth
    line = tl.minimum(tl.arange(0, COLS // STEP)[None, :] * STEP, width - 1)
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l",
        [pointer + tl.minimum(row, rows - 1) * width + line], tl.int32, False, 1,
    )  # fmt: skip


@kernel(counters=["rows"])
def _backward(
    dy_ptr, kept_ptr, mean_ptr, invvar_ptr, weight_ptr, bias_ptr, moments_ptr,
    dx_ptr, dweight_ptr, dbias_ptr, rows, width, floor,
    RMS: tl.constexpr, LEAN: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    STAGES: tl.constexpr, RELOAD: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    """Each program takes every n-th block of rows and leaves one partial row of dweight and dbias."""
    program, programs = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    col = tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    dweight, dbias = tl.zeros([ROWS, COLS], tl.float32), tl.zeros([ROWS, COLS], tl.float32)
    for block in tl.range(program, tl.cdiv(rows, ROWS), programs, num_stages=STAGES):
        row = block * ROWS + tl.arange(0, ROWS)[:, None].to(tl.int64)
        if PREFETCH:
            _prefetch(dy_ptr, row + PREFETCH * programs * ROWS, col, rows, width, COLS)
            _prefetch(kept_ptr, row + PREFETCH * programs * ROWS, col, rows, width, COLS)
        dy, weighted, normalized, invvar = _backward_inputs(
            dy_ptr, kept_ptr, mean_ptr, invvar_ptr, weight_ptr, bias_ptr,
            row, col, rows, width, floor, LEAN, "",
        )  # fmt: skip
        dweight += dy * normalized
        dbias += dy
        if moments_ptr is None:
            along = tl.sum(weighted * normalized, 1)[:, None]
            total = 0.0 if RMS else tl.sum(weighted, 1)[:, None]
        else:
            along = _read(moments_ptr, 2 * row, row < rows)
            total = 0.0 if RMS else _read(moments_ptr, 2 * row + 1, row < rows)
        if RELOAD:
            dy, weighted, normalized, invvar = _backward_inputs(
                dy_ptr, kept_ptr, mean_ptr, invvar_ptr, weight_ptr, bias_ptr,
                row, col, rows, width, floor, LEAN, "evict_first",
            )  # fmt: skip
        dx = (weighted - normalized * (along / width) - total / width) * invvar
        tl.store(dx_ptr + row * width + col, dx, (row < rows) & (col < width))
    if dweight_ptr is not None:
        tl.store(dweight_ptr + program * width + col, tl.sum(dweight, 0)[None, :], col < width)
    if dbias_ptr is not None:
        tl.store(dbias_ptr + program * width + col, tl.sum(dbias, 0)[None, :], col < width)


class _Shape(NamedTuple):
    rows: int
    cols: int
    warps: int
    programs_per_sm: int = 0
    stages: int = 1
    reload: bool = False
    prefetch: int = 0


@cache
def _forward_shape(cols: int, element_size: int) -> _Shape:
    if cols > _WIDEST_FORWARD:
        return _Shape(1, _TILE, 8)
    return _Shape(max(1, 2048 // cols), cols, min(32, max(4, cols // 1024)))


@cache
def _backward_shape(cols: int, element_size: int) -> _Shape:
    if cols > _WIDEST_BACKWARD:
        return _Shape(1, _TILE, 8, 2)
    return _Shape(
        max(1, 2048 // cols), cols, min(16, max(4, cols // 512)), max(1, min(4, 8192 // cols))
    )


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    y: Tensor,
    mean: Tensor | None,
    invvar: Tensor | None,
    width: int,
    eps: float,
    rms: bool,
) -> None:
    """Fill `y`, and the statistics if they are given. All tensors are contiguous."""
    rows, shape = x.numel() // width, _forward_shape(power_of_two_above(width), x.element_size())
    tiles = ceil_div(width, shape.cols)
    if tiles > 1:
        if invvar is None:
            invvar = x.new_empty(rows, dtype=torch.float32)
            mean = None if rms else torch.empty_like(invvar)
        _row_statistics((rows,), x, mean, invvar, width, eps, COLS=4 * _TILE, num_warps=16)
    _forward(
        (ceil_div(rows, shape.rows) * tiles,), x, weight, bias, y, mean, invvar,
        rows, width, tiles, eps,
        RMS=rms, TILED=tiles > 1, ROWS=shape.rows, COLS=shape.cols, num_warps=shape.warps,
    )  # fmt: skip


def backward(
    dy: Tensor,
    kept: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dx: Tensor,
    dweight: Tensor | None,
    dbias: Tensor | None,
    width: int,
    smallest_gain: float,
    rms: bool,
    lean: bool,
) -> None:
    """Fill `dx`, and the parameters' gradients if they are given. All tensors are contiguous."""
    rows = dy.numel() // width
    shape = _backward_shape(power_of_two_above(width), max(dy.element_size(), kept.element_size()))
    tiles = ceil_div(width, shape.cols)
    inputs = dy, kept, mean, invvar, weight, bias if lean else None
    moments = None
    if tiles > 1:
        moments = dy.new_empty(rows, 2, dtype=torch.float32)
        sizes = rows, width, smallest_gain
        _row_moments((rows,), *inputs, moments, *sizes, LEAN=lean, COLS=_TILE, num_warps=8)
    resident = max(1, multiprocessors(dy.device) * shape.programs_per_sm // tiles)
    programs = min(ceil_div(rows, shape.rows), resident)
    wanted = [gradient for gradient in (dweight, dbias) if gradient is not None]
    partials = dy.new_empty(len(wanted), programs, width, dtype=torch.float32)
    _backward(
        (programs, tiles), *inputs, moments, dx,
        None if dweight is None else partials, None if dbias is None else partials[-1],
        rows, width, smallest_gain,
        RMS=rms, LEAN=lean, ROWS=shape.rows, COLS=shape.cols, num_warps=shape.warps,
        STAGES=shape.stages, RELOAD=shape.reload, PREFETCH=shape.prefetch,
    )  # fmt: skip
    if wanted:
        sum_columns(partials, *wanted)
