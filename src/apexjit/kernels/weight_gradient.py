"""`total += dy.T @ x` for 16-bit factors and a float32 total, if torch cannot ask cuBLAS."""

import triton.language as tl
from torch import Tensor

from apexjit.runtime.kernel import ceil_div, kernel

_TILE, _DEPTH, _GROUP = 128, 64, 8


@kernel(counters=["rows"])
def _accumulate(
    x_ptr, dy_ptr, total_ptr, rows, inputs, outputs,
    TILE: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    # Programs that run together cover a squarish patch of the total, so they share loads in L2.
    down, across, program = tl.cdiv(outputs, TILE), tl.cdiv(inputs, TILE), tl.program_id(0)
    i, j = tl.swizzle2d(program // across, program % across, down, across, GROUP)
    output, input = i * TILE + tl.arange(0, TILE)[:, None], j * TILE + tl.arange(0, TILE)[None, :]
    step = tl.arange(0, DEPTH)
    dy_ptr += step[None, :].to(tl.int64) * outputs + output
    x_ptr += step[:, None].to(tl.int64) * inputs + input
    product = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, rows, DEPTH):
        dy = tl.load(dy_ptr, (step[None, :] < rows - start) & (output < outputs), other=0.0)
        x = tl.load(x_ptr, (step[:, None] < rows - start) & (input < inputs), other=0.0)
        product = tl.dot(dy, x, product)
        dy_ptr += tl.cast(outputs, tl.int64) * DEPTH
        x_ptr += tl.cast(inputs, tl.int64) * DEPTH
    total_ptr += output.to(tl.int64) * inputs + input
    mask = (output < outputs) & (input < inputs)
    tl.store(total_ptr, tl.load(total_ptr, mask) + product, mask)


def accumulate(x: Tensor, dy: Tensor, total: Tensor) -> None:
    """All three are contiguous matrices."""
    outputs, inputs = total.shape
    tiles = ceil_div(outputs, _TILE) * ceil_div(inputs, _TILE)
    _accumulate(
        (tiles,), x, dy, total, len(x), inputs, outputs,
        TILE=_TILE, DEPTH=_DEPTH, GROUP=_GROUP, num_warps=8, num_stages=3,
    )  # fmt: skip
