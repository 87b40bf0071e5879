"""Layer norm and RMS norm: one forward and one backward kernel, with compile-time flags.

A program holds whole rows in registers, so each tensor crosses the memory bus once. Rows too wide
for that are cut into tiles, after a first kernel has taken the sums along them.
"""

from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from apexjit.kernels.columns import sum_columns
from apexjit.runtime.kernel import (
    ceil_div,
    kernel,
    multiprocessors,
    power_of_two_above,
    shared_memory,
)
from apexjit.runtime.memory import read

_WIDEST_FORWARD, _WIDEST_BACKWARD, _TILE = 32768, 16384, 4096
_WIDEST_ODD_FORWARD, _WIDEST_ODD_BACKWARD = 16384, 12288  # each element's address takes registers
_WIDEST_HELD_GAIN = (
    8192  # beyond this, backward reloads the weight rather than keep it in registers
)


@triton.jit
def _gain(weight_ptr, col, width):
    if weight_ptr is None:
        return tl.full(col.shape, 1.0, tl.float32)
    else:
        return read(weight_ptr, col, col < width)


@kernel
def _row_statistics(x_ptr, mean_ptr, invvar_ptr, width, eps, COLS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * width
    mean = 0.0
    if mean_ptr is not None:
        total = tl.zeros([COLS], tl.float32)
        for start in range(0, width, COLS):
            col = start + tl.arange(0, COLS)
            total += read(x_ptr, col, col < width)
        mean = tl.sum(total) / width
        tl.store(mean_ptr + row, mean)
    squares = tl.zeros([COLS], tl.float32)
    for start in range(0, width, COLS):
        col = start + tl.arange(0, COLS)
        centred = tl.where(col < width, read(x_ptr, col, col < width) - mean, 0.0)
        squares += centred * centred
    tl.store(invvar_ptr + row, tl.rsqrt(tl.sum(squares) / width + eps))


@kernel(counters=["rows", "tiles"])
def _forward(
    x_ptr, weight_ptr, bias_ptr, y_ptr, mean_ptr, invvar_ptr, rows, width, tiles, eps,
    RMS: tl.constexpr, TILED: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
    RUN: tl.constexpr,
):  # fmt: skip
    program, col = tl.program_id(0), tl.arange(0, COLS)
    # Rows of an odd width are read in short runs. So must the weight be, to share their layout.
    col = (tl.multiple_of(col, RUN) if RUN < 8 else col)[None, :]
    if TILED:
        program, col = program // tiles, program % tiles * COLS + col
    row = program.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    at, mask = row * width + col, (row < rows) & (col < width)
    x = read(x_ptr, at, mask)
    if TILED:
        if not RMS:
            x -= read(mean_ptr, row, row < rows)
        invvar = read(invvar_ptr, row, row < rows)
    else:
        if not RMS:
            mean = tl.sum(x, 1)[:, None] / width
            x = tl.where(mask, x - mean, 0.0)
            if mean_ptr is not None:
                tl.store(mean_ptr + row, mean, row < rows)
        invvar = tl.rsqrt(tl.sum(x * x, 1)[:, None] / width + eps)
        if invvar_ptr is not None:
            tl.store(invvar_ptr + row, invvar, row < rows)
    y = x * invvar * _gain(weight_ptr, col, width)
    if bias_ptr is not None:
        y += read(bias_ptr, col, col < width)
    tl.store(y_ptr + at, y, mask)


@triton.jit
def _backward_terms(
    dy_ptr, kept_ptr, gain, bias_ptr, mean, invvar, row, col, rows, width, floor, LEAN: tl.constexpr
):
    """The gradient, the normalized input, and the pair of terms that are summed along a row."""
    at, mask = row * width + col, (row < rows) & (col < width)
    dy, normalized = read(dy_ptr, at, mask), read(kept_ptr, at, mask)
    if LEAN:
        if bias_ptr is not None:
            normalized -= read(bias_ptr, col, col < width)
        normalized /= tl.where(gain < 0, -1.0, 1.0) * tl.maximum(tl.abs(gain), floor)
        bound = tl.sqrt(width + 0.0)
        normalized = tl.minimum(tl.maximum(normalized, -bound), bound)
    else:
        normalized = (normalized - mean) * invvar
    return dy, normalized, tl.join(dy * gain * normalized, dy * gain)


@kernel(counters=["rows"])
def _row_sums(
    dy_ptr, kept_ptr, mean_ptr, invvar_ptr, weight_ptr, bias_ptr, sums_ptr, rows, width, floor,
    LEAN: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    mean = 0.0 if mean_ptr is None else tl.load(mean_ptr + row)
    invvar = tl.load(invvar_ptr + row)
    sums = tl.zeros([COLS, 2], tl.float32)
    for start in range(0, width, COLS):
        col = start + tl.arange(0, COLS)
        gain = _gain(weight_ptr, col, width)
        _, _, terms = _backward_terms(
            dy_ptr, kept_ptr, gain, bias_ptr, mean, invvar, row, col, rows, width, floor, LEAN
        )
        sums += terms
    tl.store(sums_ptr + 2 * row + tl.arange(0, 2), tl.sum(sums, 0))


@triton.jit
def _leave_partials(
    partials_ptr, dweight, dbias, col, width, DWEIGHT: tl.constexpr, DBIAS: tl.constexpr
):
    at = tl.program_id(0).to(tl.int64) * width + col
    if DWEIGHT:
        tl.store(partials_ptr + at, tl.sum(dweight, 0), col < width)
        at += tl.num_programs(0).to(tl.int64) * width
    if DBIAS:
        tl.store(partials_ptr + at, tl.sum(dbias, 0), col < width)


@kernel(counters=["rows"])
def _backward(
    dy_ptr, kept_ptr, mean_ptr, invvar_ptr, weight_ptr, bias_ptr, sums_ptr, dx_ptr, partials_ptr,
    rows, width, floor,
    RMS: tl.constexpr, LEAN: tl.constexpr, DWEIGHT: tl.constexpr, DBIAS: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, TAIL: tl.constexpr, HOLD_GAIN: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Each program takes every n-th block of rows and leaves one partial row of dweight and dbias.

    A tile's width must be a power of two, and padding a wide row to one runs out of registers. With
    TAIL, a second tile of half the width covers the rest of the row.
    """
    head = tl.program_id(1) * COLS + tl.arange(0, COLS)
    # Full tiles: a weight loaded as one row would get a layout of its own, at half the speed.
    col = head[None, :] + tl.zeros([ROWS, 1], tl.int32)
    held = _gain(weight_ptr, col, width)
    dweight, dbias = tl.zeros(col.shape, tl.float32), tl.zeros(col.shape, tl.float32)
    if TAIL:
        tail = COLS + tl.arange(0, COLS // 2)
        col2 = tail[None, :] + tl.zeros([ROWS, 1], tl.int32)
        held2 = _gain(weight_ptr, col2, width)
        dweight2, dbias2 = tl.zeros(col2.shape, tl.float32), tl.zeros(col2.shape, tl.float32)

    first, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(rows, ROWS)
    for block in tl.range(first, blocks, tl.num_programs(0), num_stages=STAGES):
        # From the end, where the kernel before has left rows in the L2 cache.
        row = (blocks - 1 - block) * ROWS + tl.arange(0, ROWS)[:, None]
        mean = 0.0 if mean_ptr is None else read(mean_ptr, row, row < rows)
        invvar = read(invvar_ptr, row, row < rows)
        gain = held if HOLD_GAIN else _gain(weight_ptr, col, width)
        dy, normalized, terms = _backward_terms(
            dy_ptr, kept_ptr, gain, bias_ptr, mean, invvar, row, col, rows, width, floor, LEAN
        )
        dweight += dy * normalized
        dbias += dy
        if sums_ptr is None:
            sums = tl.sum(terms, 1)
        else:
            sums = read(sums_ptr, 2 * row + tl.arange(0, 2)[None, :], row < rows)
        if TAIL:
            gain2 = held2 if HOLD_GAIN else _gain(weight_ptr, col2, width)
            dy2, normalized2, terms2 = _backward_terms(
                dy_ptr, kept_ptr, gain2, bias_ptr, mean, invvar, row, col2, rows, width, floor, LEAN
            )
            dweight2 += dy2 * normalized2
            dbias2 += dy2
            sums += tl.sum(terms2, 1)
        slope, level = tl.split(sums / width)
        slope, level = slope[:, None], 0.0 if RMS else level[:, None]
        dx = (dy * gain - normalized * slope - level) * invvar
        tl.store(dx_ptr + row * width + col, dx, (row < rows) & (col < width))
        if TAIL:
            dx2 = (dy2 * gain2 - normalized2 * slope - level) * invvar
            tl.store(dx_ptr + row * width + col2, dx2, (row < rows) & (col2 < width))

    _leave_partials(partials_ptr, dweight, dbias, head, width, DWEIGHT, DBIAS)
    if TAIL:
        _leave_partials(partials_ptr, dweight2, dbias2, tail, width, DWEIGHT, DBIAS)


class _Shape(NamedTuple):
    rows: int
    cols: int
    warps: int
    programs_per_sm: int = 1
    stages: int = 1
    tail: bool = False

    @property
    def registers(self) -> int | None:
        """All that 16 warps can have. Left to itself, ptxas may give them 32 and spill the rest."""
        return 128 if self.warps == 16 else None


def _forward_shape(width: int) -> _Shape:
    cols = power_of_two_above(width)
    if cols > (_WIDEST_ODD_FORWARD if width % 2 else _WIDEST_FORWARD):
        return _Shape(1, _TILE, warps=8)
    rows = max(1, 2048 // cols)
    # Few warps make for short reductions: 32 warps on 16,384 columns took 1.5 times as long as 8.
    per_thread = 16 if cols <= 128 else 32 if cols <= 4096 else 64
    return _Shape(rows, cols, warps=rows * cols // (32 * per_thread))


def _backward_shape(width: int, element_size: int, lean: bool, shared_bytes: int) -> _Shape:
    cols = power_of_two_above(width)
    if width > (_WIDEST_ODD_BACKWARD if width % 2 else _WIDEST_BACKWARD):
        cols, tail = _TILE, False
    elif tail := cols > 4096 and 4 * width <= 3 * cols:
        cols //= 2
    rows = max(1, 2048 // cols)
    elements = rows * cols + tail * cols // 2
    warps = 16 if elements == _WIDEST_BACKWARD else 4 if 512 <= cols <= 2048 else 8
    programs = min(3 if cols < 1024 else 4, max(1, 16384 // (elements * element_size)))
    # Three stages keep two blocks of rows in flight through shared memory, which is worth 20 to 30%
    # on an H200. The widest rows have no registers to spare for that.
    loads = 2 + lean + (elements > _WIDEST_HELD_GAIN)
    fits = 2 * loads * elements * element_size * programs + 1024 <= shared_bytes
    return _Shape(rows, cols, warps, programs, 3 if fits and elements < 16384 else 1, tail)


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
    rows, shape = x.numel() // width, _forward_shape(width)
    tiles = ceil_div(width, shape.cols)
    if tiles > 1:
        if invvar is None:
            invvar = x.new_empty(rows, dtype=torch.float32)
            mean = None if rms else torch.empty_like(invvar)
        _row_statistics((rows,), x, mean, invvar, width, eps, COLS=4 * _TILE, num_warps=16)
    _forward(
        (ceil_div(rows, shape.rows) * tiles,), x, weight, bias, y, mean, invvar,
        rows, width, tiles, eps,
        RMS=rms, TILED=tiles > 1, ROWS=shape.rows, COLS=shape.cols, RUN=gcd(width, 8),
        num_warps=shape.warps,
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
    element_size = max(t.element_size() for t in (dy, kept, weight, bias) if t is not None)
    shape = _backward_shape(width, element_size, lean, shared_memory(dy.device))
    tiles = 1 if shape.tail else ceil_div(width, shape.cols)
    inputs = dy, kept, mean, invvar, weight, bias if lean else None
    sizes, sums = (rows, width, smallest_gain), None
    if tiles > 1:
        sums = dy.new_empty(rows, 2, dtype=torch.float32)
        _row_sums((rows,), *inputs, sums, *sizes, LEAN=lean, COLS=_TILE, num_warps=8)
    resident = max(1, multiprocessors(dy.device) * shape.programs_per_sm // tiles)
    programs = min(ceil_div(rows, shape.rows), resident)
    wanted = [gradient for gradient in (dweight, dbias) if gradient is not None]
    partials = dy.new_empty(len(wanted), programs, width, dtype=torch.float32) if wanted else None
    _backward(
        (programs, tiles), *inputs, sums, dx, partials, *sizes,
        RMS=rms, LEAN=lean, DWEIGHT=dweight is not None, DBIAS=dbias is not None,
        ROWS=shape.rows, COLS=shape.cols, TAIL=shape.tail, STAGES=shape.stages,
        HOLD_GAIN=tiles > 1 or width <= _WIDEST_HELD_GAIN, num_warps=shape.warps,
        maxnreg=shape.registers,
    )  # fmt: skip
    if partials is not None:
        sum_columns(partials, *wanted)
