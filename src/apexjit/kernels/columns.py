"""Adds up the partial rows that a backward kernel's programs leave, in a fixed order."""

import triton.language as tl
from torch import Tensor

from apexjit.runtime.kernel import ceil_div, kernel

_ROWS, _COLS = 128, 32


@kernel(counters=["rows"])
def _sum_columns(
    partials_ptr, first_ptr, second_ptr, rows, width, ROWS: tl.constexpr, COLS: tl.constexpr
):
    which = tl.program_id(1)
    col = tl.program_id(0) * COLS + tl.arange(0, COLS)
    total = tl.zeros([ROWS, COLS], tl.float32)
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        at = (which * rows + row).to(tl.int64) * width + col[None, :]
        total += tl.load(partials_ptr + at, (row < rows) & (col[None, :] < width), other=0.0)
    sums = tl.sum(total, 0)
    tl.store(first_ptr + col, sums, (col < width) & (which == 0))
    if second_ptr is not None:
        tl.store(second_ptr + col, sums, (col < width) & (which == 1))


def sum_columns(partials: Tensor, first: Tensor, second: Tensor | None = None) -> None:
    """Sum float32 `partials` [outputs, rows, width] over its rows, into one or two outputs."""
    outputs, rows, width = partials.shape
    grid = ceil_div(width, _COLS), outputs
    _sum_columns(grid, partials, first, second, rows, width, ROWS=_ROWS, COLS=_COLS, num_warps=8)
