"""Scaled softmax along rows: plain, masked or causal, as one forward and one backward kernel.

A program holds whole rows in registers, so each tensor crosses the memory bus once. Rows too wide
for that are read twice, in tiles. The causal form does not read above the diagonal.
"""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from apexjit.runtime.kernel import ceil_div, kernel, power_of_two_above
from apexjit.runtime.memory import from_the_end

_MOST_WARPS = 16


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
def _extent(row, rows, width, CAUSAL: tl.constexpr):
    """How many columns of each row to read. A causal row stops at the diagonal's vector."""
    extent = width
    if CAUSAL:
        extent = tl.minimum((row % width // 8 + 1) * 8, width)
    return tl.where(row < rows, extent, 0)


@triton.jit
def _read(row_ptr, col, extent, diagonal):
    values = tl.load(row_ptr + col, col < extent, other=0.0).to(tl.float32)
    return values if diagonal is None else tl.where(col <= diagonal, values, 0.0)


@triton.jit
def _product(weights, factor, CAUSAL: tl.constexpr):
    """Zero weights, as above the diagonal, give zero even where the factor has overflowed."""
    return tl.where(weights == 0, 0.0, weights * factor) if CAUSAL else weights * factor


@triton.jit
def _scores(x_ptr, mask_ptr, col, extent, diagonal, scale, masked_score):
    """The scaled and masked scores, and for each row 1 if the mask leaves any of them."""
    scores, alive = tl.load(x_ptr + col, col < extent).to(tl.float32) * scale, 1
    if mask_ptr is not None:
        # Longer runs of bytes would give the scores another layout than the output has.
        pointers = tl.max_contiguous(mask_ptr + col, [1, 8])
        masked = tl.load(pointers, col < extent, other=1) != 0
        scores = tl.where(masked, masked_score, scores)
        alive = tl.max(tl.where(masked, 0, 1), 1)[:, None]
    visible = col < extent if diagonal is None else col <= diagonal
    return tl.where(visible, scores, -float("inf")), alive


@kernel(counters=["rows", "heads", "queries"])
def _forward(
    x_ptr, mask_ptr, y_ptr, rows, width, scale, masked_score,
    heads, queries, batch_stride, head_stride, query_stride,
    CAUSAL: tl.constexpr, TILED: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(rows.dtype) * ROWS + tl.arange(0, ROWS)[:, None]
    extent = _extent(row, rows, width, CAUSAL)
    diagonal = row % width if CAUSAL else None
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
            scores, some = _scores(x_ptr, mask_ptr, col, extent, diagonal, scale, masked_score)
            peak, total = accumulate(scores, peak, total)
            alive |= some
        for start in range(0, width, COLS):
            col = start + tl.arange(0, COLS)[None, :]
            scores, _ = _scores(x_ptr, mask_ptr, col, extent, diagonal, scale, masked_score)
            y = _product(exp(scores - peak[:, None]), alive / total[:, None], CAUSAL)
            tl.store(y_ptr + col, y, (row < rows) & (col < width))
    else:
        col = tl.arange(0, COLS)[None, :]
        scores, alive = _scores(x_ptr, mask_ptr, col, extent, diagonal, scale, masked_score)
        weights = exp(scores - tl.max(scores, 1)[:, None])
        y = _product(weights, alive / tl.sum(weights, 1)[:, None], CAUSAL)
        tl.store(y_ptr + col, y, (row < rows) & (col < width))


@kernel(counters=["rows"])
def _backward(
    dy_ptr, y_ptr, dx_ptr, rows, width, scale,
    CAUSAL: tl.constexpr, TILED: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0) if CAUSAL else from_the_end()  # long causal rows lose 3% backwards
    row = block.to(rows.dtype) * ROWS + tl.arange(0, ROWS)[:, None]
    extent = _extent(row, rows, width, CAUSAL)
    diagonal = row % width if CAUSAL else None
    first = row.to(tl.int64) * width
    along = tl.zeros([ROWS, 1], tl.float32)
    if TILED:
        for start in range(0, width, COLS):
            col = start + tl.arange(0, COLS)[None, :]
            dy = _read(dy_ptr + first, col, extent, diagonal)
            along += tl.sum(dy * _read(y_ptr + first, col, extent, diagonal), 1)[:, None]
    for start in range(0, width if TILED else COLS, COLS):
        col = start + tl.arange(0, COLS)[None, :]
        dy = _read(dy_ptr + first, col, extent, diagonal)
        y = _read(y_ptr + first, col, extent, diagonal)
        if not TILED:
            along = tl.sum(dy * y, 1)[:, None]
        dx = _product(y, scale * (dy - along), CAUSAL)
        tl.store(dx_ptr + first + col, dx, (row < rows) & (col < width))


@cache
def _shape(width: int, per_warp: int) -> dict[str, int]:
    """As few warps as `per_warp` elements each allow: sums across warps cost instructions."""
    cols = power_of_two_above(width)
    if width % 8:  # without vectors, every element needs registers for its address
        per_warp //= 2
    if tiled := cols > _MOST_WARPS * per_warp:
        cols, per_warp = _MOST_WARPS * 512, 512
    rows = min(max(1, per_warp // cols), 32)
    return {"TILED": tiled, "ROWS": rows, "COLS": cols, "num_warps": max(1, cols // per_warp)}


def _broadcast_strides(mask: Tensor) -> list[int]:
    """Those of batches, heads and queries."""
    strides = [stride * (size > 1) for size, stride in zip(mask.shape, mask.stride(), strict=True)]
    return [0, 0, *strides][-4:-1]


def forward(
    x: Tensor, mask: Tensor | None, y: Tensor, scale: float, masked_score: float, causal: bool
) -> None:
    """Fill `y`. It and `x` are contiguous; `mask` broadcasts to them and has contiguous rows."""
    width = x.shape[-1]
    # The diagonal takes registers, and so does a mask that cannot be read in vectors.
    per_warp = 1024 if causal else 2048
    if mask is not None and width % 8:
        per_warp = 512 if 512 < width <= 4096 else 1024
    rows, shape = x.numel() // width, _shape(width, per_warp)
    mask_layout = (None,) * 5 if mask is None else (*x.shape[1:3], *_broadcast_strides(mask))
    _forward(
        (ceil_div(rows, shape["ROWS"]),), x, mask, y, rows, width, scale, masked_score,
        *mask_layout, CAUSAL=causal, **shape,
    )  # fmt: skip


def backward(dy: Tensor, y: Tensor, dx: Tensor, scale: float, causal: bool) -> None:
    """Fill `dx`. All tensors are contiguous."""
    width = y.shape[-1]
    rows, shape = y.numel() // width, _shape(width, 1024)
    _backward(
        (ceil_div(rows, shape["ROWS"]),), dy, y, dx, rows, width, scale, CAUSAL=causal, **shape
    )
