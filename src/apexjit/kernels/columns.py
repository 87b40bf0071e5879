"""Adds up the partial rows that a backward kernel's programs leave, in a fixed order."""

import triton.language as tl
from torch import Tensor

from apexjit.runtime.kernel import ceil_div, kernel, power_of_two_above

_TILE, _PROGRAMS = 4096, 256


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
    cols = min(max(8, power_of_two_above(width) // _PROGRAMS), _TILE // 4)
    _sum_columns(
        (ceil_div(width, cols), outputs), partials, first, second, rows, width,
        ROWS=_TILE // cols, COLS=cols, num_warps=8,
    )  # fmt: skip
