"""What lies between the matrix products of dense layers.

In backward, one kernel takes the gradient back through the activation and sums it over the rows for
the bias, so that it crosses the memory bus once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from apexjit.kernels.columns import sum_columns
from apexjit.runtime.kernel import ceil_div, kernel, multiprocessors, power_of_two_above
from apexjit.runtime.memory import read

# Up to this many rows a program takes whole columns, which saves the launch that adds up partials.
_FEW_ROWS = 2048
_TILE, _WIDEST, _WARPS, _PROGRAMS_PER_SM = 4096, 256, 8, 3

# GELU in its tanh form is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x**3)).
_LINEAR = tl.constexpr(1.5957691216057308)
_CUBIC = tl.constexpr(0.044715 * _LINEAR.value)


@triton.jit
def _gelu_gate(z):
    return tl.sigmoid(z * (_LINEAR + _CUBIC * (z * z)))


@kernel(counters=["rows"])
def _activate(z_ptr, y_ptr, rows, width, GELU: tl.constexpr, TILE: tl.constexpr):
    size = tl.cast(rows, tl.int64) * width
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    z = read(z_ptr, at, at < size)
    tl.store(y_ptr + at, z * _gelu_gate(z) if GELU else tl.sigmoid(z), at < size)


def activate(z: Tensor, y: Tensor, activation: str) -> None:
    """Fill `y`, which may be `z`, with GELU or the sigmoid. Both are contiguous matrices."""
    grid = (ceil_div(z.numel(), _TILE),)
    _activate(grid, z, y, *z.shape, GELU=activation == "gelu", TILE=_TILE, num_warps=_WARPS)


@triton.jit
def _through_activation(dy, kept, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        dy = tl.where(kept <= 0, 0.0, dy)
    elif ACTIVATION == "sigmoid":
        dy *= kept * (1 - kept)
    else:
        gate = _gelu_gate(kept)
        dy *= gate + gate * (1 - gate) * kept * (_LINEAR + 3 * _CUBIC * (kept * kept))
    return dy


@kernel(counters=["rows"])
def _backward(
    dy_ptr, kept_ptr, dz_ptr, sums_ptr, rows, width,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Each program takes every n-th block of a strip of columns and leaves one row of sums."""
    program = tl.program_id(1).to(tl.int64)
    col = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]
    sums = tl.zeros([ROWS, COLS], tl.float32)
    for block in range(program, tl.cdiv(rows, ROWS), tl.num_programs(1)):
        row = block * ROWS + tl.arange(0, ROWS)[:, None].to(tl.int64)
        at, mask = row * width + col, (row < rows) & (col < width)
        dz = tl.load(dy_ptr + at, mask, other=0.0).to(tl.float32)
        if kept_ptr is not None:
            kept = tl.load(kept_ptr + at, mask, other=0.0).to(tl.float32)
            dz = _through_activation(dz, kept, ACTIVATION)
            tl.store(dz_ptr + at, dz, mask)
        sums += dz
    if sums_ptr is not None:
        tl.store(sums_ptr + program * width + col, tl.sum(sums, 0)[None, :], col < width)


def backward(
    dy: Tensor, kept: Tensor | None, dz: Tensor, dbias: Tensor | None, activation: str
) -> None:
    """Fill `dz`, which may be `dy`, if there is an activation, and `dbias` if it is given.

    All tensors are contiguous.
    """
    rows, width = dy.shape
    if rows <= _FEW_ROWS:
        _backward(
            (ceil_div(width, 32),), dy, kept, dz, dbias, rows, width,
            ACTIVATION=activation, ROWS=256, COLS=32, num_warps=16,
        )  # fmt: skip
        return
    cols = min(power_of_two_above(width), _WIDEST)
    strips, block = ceil_div(width, cols), _TILE // cols
    resident = max(1, multiprocessors(dy.device) * _PROGRAMS_PER_SM // strips)
    programs = min(ceil_div(rows, block), resident)
    partials = None if dbias is None else dy.new_empty(1, programs, width, dtype=torch.float32)
    _backward(
        (strips, programs), dy, kept, dz, partials, rows, width,
        ACTIVATION=activation, ROWS=block, COLS=cols, num_warps=_WARPS,
    )  # fmt: skip
    if partials is not None and dbias is not None:
        sum_columns(partials, dbias)
