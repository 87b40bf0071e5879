"""Scaled softmax along rows: plain, masked or causal, as one forward and one backward kernel.

A program holds whole rows in registers, so each tensor crosses the memory bus once. Rows too wide
for that are read twice, in tiles. The causal form does not read above the diagonal.
"""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from apexjit.runtime.kernel import ceil_div, kernel, power_of_two_above

_WIDEST, _TILE = 32768, 8192


@triton.jit
def exp(x):
    """In two instructions. `tl.exp` takes five, to give results below 1e-38."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def accumulate(x, peak, total):
    """Take a tile into its rows' running maximum, and their sum of exponentials below that."""
    higher = tl.maximum(tl.maximum(peak, tl.max(x, 1)), -3.4028234e38)  # finite, though x is -inf
    return higher, total * exp(peak - higher) + tl.sum(exp(x - higher[:, None]), 1)


@triton.jit
def _visible(row, rows, width, CAUSAL: tl.constexpr):
    """How many columns of each row take part, and how many to read so that loads stay vectors."""
    visible, readable = width, width
    if CAUSAL:
        visible = row % width + 1
        readable = (visible + 7) // 8 * 8
    return visible, tl.where(row < rows, readable, 0)


@triton.jit
def _read(row_ptr, col, width, visible, readable):
    values = tl.load(row_ptr + col, (col < width) & (col < readable)).to(tl.float32)
    return tl.where(col < visible, values, 0.0)


@triton.jit
def _scores(x_ptr, mask_ptr, col, width, visible, readable, scale, masked_score):
    """The scaled and masked scores, and for each row 1 if the mask leaves any of them."""
    scores = _read(x_ptr, col, width, visible, readable) * scale
    alive = 1
    if mask_ptr is not None:
        # Longer runs of bytes would give the scores another layout than the output has.
        pointers = tl.max_contiguous(mask_ptr + col, [1, 8])
        masked = tl.load(pointers, (col < width) & (col < readable), other=1) != 0
        scores = tl.where(masked, masked_score, scores)
        alive = tl.max(tl.where(masked, 0, 1), 1)[:, None]
    return tl.where(col < visible, scores, -float("inf")), alive


@kernel(counters=["rows", "heads", "queries"])
def _forward(
    x_ptr, mask_ptr, y_ptr, rows, width, scale, masked_score,
    heads, queries, batch_stride, head_stride, query_stride,
    CAUSAL: tl.constexpr, TILED: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(rows.dtype) * ROWS + tl.arange(0, ROWS)[:, None]
    visible, readable = _visible(row, rows, width, CAUSAL)
    x_ptr += row.to(tl.int64) * width
    y_ptr += row.to(tl.int64) * width
    if mask_ptr is not None:
        matrix = row // queries
        mask_ptr += (
            (matrix // heads).to(tl.int64) * batch_stride
            + (matrix % heads).to(tl.int64) * head_stride
            + (row % queries).to(tl.int64) * query_stride
        )
    if TILED:
        peak, total = tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS], tl.float32)
        alive = tl.zeros([ROWS, 1], tl.int32)
        for start in range(0, width, COLS):
            col = start + tl.arange(0, COLS)[None, :]
            scores, some = _scores(
                x_ptr, mask_ptr, col, width, visible, readable, scale, masked_score
            )
            peak, total = accumulate(scores, peak, total)
            alive |= some
        for start in range(0, width, COLS):
            col = start + tl.arange(0, COLS)[None, :]
            scores, _ = _scores(x_ptr, mask_ptr, col, width, visible, readable, scale, masked_score)
            y = tl.where(col < visible, exp(scores - peak[:, None]) * (alive / total[:, None]), 0.0)
            tl.store(y_ptr + col, y, (row < rows) & (col < width))
    else:
        col = tl.arange(0, COLS)[None, :]
        scores, alive = _scores(x_ptr, mask_ptr, col, width, visible, readable, scale, masked_score)
        weights = exp(scores - tl.max(scores, 1)[:, None])
        y = tl.where(col < visible, weights * (alive / tl.sum(weights, 1)[:, None]), 0.0)
        tl.store(y_ptr + col, y, (row < rows) & (col < width))


@kernel(counters=["rows"])
def _backward(
    dy_ptr, y_ptr, dx_ptr, rows, width, scale,
    CAUSAL: tl.constexpr, TILED: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(rows.dtype) * ROWS + tl.arange(0, ROWS)[:, None]
    visible, readable = _visible(row, rows, width, CAUSAL)
    first = row.to(tl.int64) * width
    along = tl.zeros([ROWS, 1], tl.float32)
    if TILED:
        for start in range(0, width, COLS):
            col = start + tl.arange(0, COLS)[None, :]
            dy = _read(dy_ptr + first, col, width, visible, readable)
            along += tl.sum(dy * _read(y_ptr + first, col, width, visible, readable), 1)[:, None]
    for start in range(0, width if TILED else COLS, COLS):
        col = start + tl.arange(0, COLS)[None, :]
        dy = _read(dy_ptr + first, col, width, visible, readable)
        y = _read(y_ptr + first, col, width, visible, readable)
        if not TILED:
            along = tl.sum(dy * y, 1)[:, None]
        dx = tl.where(col < visible, scale * y * (dy - along), 0.0)
        tl.store(dx_ptr + first + col, dx, (row < rows) & (col < width))


class _Shape(NamedTuple):
    rows: int
    cols: int
    warps: int


@cache
def _forward_shape(cols: int, causal: bool) -> _Shape:
    if cols > _WIDEST:
        return _Shape(1, _TILE, 16)
    return _Shape(max(1, 1024 // cols), cols, max(2, cols // 1024))


@cache
def _backward_shape(cols: int, causal: bool) -> _Shape:
    if cols > _WIDEST // 2:
        return _Shape(1, _TILE, 16)
    return _Shape(max(1, 1024 // cols), cols, max(2, cols // 512))


def _broadcast_strides(mask: Tensor) -> list[int]:
    """Those of batches, heads and queries."""
    strides = [stride * (size > 1) for size, stride in zip(mask.shape, mask.stride(), strict=True)]
    return [0, 0, *strides][-4:-1]


def forward(
    x: Tensor, mask: Tensor | None, y: Tensor, scale: float, masked_score: float, causal: bool
) -> None:
    """Fill `y`. It and `x` are contiguous; `mask` broadcasts to them and has contiguous rows."""
    width = x.shape[-1]
    rows, shape = x.numel() // width, _forward_shape(power_of_two_above(width), causal)
    mask_layout = (None,) * 5 if mask is None else (*x.shape[1:3], *_broadcast_strides(mask))
    _forward(
        (ceil_div(rows, shape.rows),), x, mask, y, rows, width, scale, masked_score, *mask_layout,
        CAUSAL=causal, TILED=width > shape.cols, ROWS=shape.rows, COLS=shape.cols,
        num_warps=shape.warps,
    )  # fmt: skip


def backward(dy: Tensor, y: Tensor, dx: Tensor, scale: float, causal: bool) -> None:
    """Fill `dx`. All tensors are contiguous."""
    width = y.shape[-1]
    rows, shape = y.numel() // width, _backward_shape(power_of_two_above(width), causal)
    _backward(
        (ceil_div(rows, shape.rows),), dy, y, dx, rows, width, scale,
        CAUSAL=causal, TILED=width > shape.cols, ROWS=shape.rows, COLS=shape.cols,
        num_warps=shape.warps,
    )  # fmt: skip
