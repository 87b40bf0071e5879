"""Rotary position embedding in every layout, and its transpose for backward, as one kernel.

A thread rotates the same channels of several heads of a token, so it reads their angles once.
"""

import os

import triton
import triton.language as tl
from torch import Tensor

from apexjit.runtime.kernel import ceil_div, kernel, power_of_two_above

_INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")


@triton.jit
def _cos_and_sin(angle):
    if _INTERPRETED:  # which cannot run assembly
        cos, sin = tl.cos(angle), tl.sin(angle)
    else:
        # The library's functions would cost more than the memory traffic. The hardware's are good
        # to 5e-7, but only within one turn, so take off whole turns, with 2 pi in two parts.
        turns = tl.floor(angle * 0.15915494309189535 + 0.5)
        angle = tl.fma(turns, 1.7484555314695172e-7, tl.fma(turns, -6.2831854820251465, angle))
        cos, sin = tl.inline_asm_elementwise(
            "cos.approx.ftz.f32 $0, $2; sin.approx.ftz.f32 $1, $2;", "=&r,=r,r",
            [angle], (tl.float32, tl.float32), True, 1,
        )  # fmt: skip
    return cos, sin


@triton.jit
def _factors(table_ptr, sin_ptr, at, mask):
    """Cosines and sines. The first table holds angles if there is no second."""
    cos = tl.load(table_ptr + at, mask).to(tl.float32)
    if sin_ptr is None:
        cos, sin = _cos_and_sin(cos)
    else:
        sin = tl.load(sin_ptr + at, mask).to(tl.float32)
    return cos, sin


@triton.jit
def _rotate(
    x_ptr, y_ptr, table_ptr, sin_ptr, position, inside, placed, half, x_stride, y_stride,
    TRANSPOSED: tl.constexpr, HEADS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Rotate `2 * half` channels of several heads. Rows that are not `placed` are copied."""
    col, placed = tl.arange(0, COLS)[None, :], placed[:, None]
    mask, at = inside & (col < half), position[:, None].to(tl.int64) * 2 * half + col
    cos1, sin1 = _factors(table_ptr, sin_ptr, at, mask & placed)
    cos2, sin2 = _factors(table_ptr, sin_ptr, at + half, mask & placed)
    if TRANSPOSED:
        sin1, sin2 = -sin2, -sin1
    for _ in tl.static_range(HEADS):
        x1 = tl.load(x_ptr + col, mask).to(tl.float32)
        x2 = tl.load(x_ptr + half + col, mask).to(tl.float32)
        tl.store(y_ptr + col, tl.where(placed, x1 * cos1 - x2 * sin1, x1), mask)
        tl.store(y_ptr + half + col, tl.where(placed, x2 * cos2 + x1 * sin2, x2), mask)
        x_ptr += x_stride
        y_ptr += y_stride


@triton.jit
def _packed_position(starts_ptr, sequences, token):
    """A token's place in its sequence, by bisection. Negative if it is in none."""
    found, span = tl.zeros_like(token), sequences + 1
    while span > 1:
        middle = found + span // 2
        found = tl.where(tl.load(starts_ptr + middle) <= token, middle, found)
        span -= span // 2
    return tl.where(found < sequences, token - tl.load(starts_ptr + found), -1)


@kernel(counters=["rows", "batch", "groups", "positions", "sequences", "image_width"])
def _rope(
    x_ptr, y_ptr, table_ptr, sin_ptr, across_cos_ptr, across_sin_ptr, starts_ptr,
    rows, batch, groups, positions, sequences, image_width, half, width,
    x_step_stride, x_batch_stride, x_head_stride, y_step_stride, y_batch_stride,
    TRANSPOSED: tl.constexpr, ROWS: tl.constexpr, HEADS: tl.constexpr, COLS: tl.constexpr,
    COPIED: tl.constexpr,
):  # fmt: skip
    """A row is a group of `HEADS` heads of one token, which lie `groups` heads apart."""
    row = tl.program_id(0).to(rows.dtype) * ROWS + tl.arange(0, ROWS)
    token, head = row // groups, (row % groups).to(tl.int64)
    step, sample = token // batch, (token % batch).to(tl.int64)
    x_at = step.to(tl.int64) * x_step_stride + sample * x_batch_stride + head * x_head_stride
    y_at = step.to(tl.int64) * y_step_stride + sample * y_batch_stride + head * width
    x_ptr, y_ptr, inside = x_ptr + x_at[:, None], y_ptr + y_at[:, None], (row < rows)[:, None]
    x_stride, y_stride = groups.to(tl.int64) * x_head_stride, groups * width
    position, placed = step, tl.full([ROWS], 1, tl.int1)
    if starts_ptr is not None:
        position = _packed_position(starts_ptr, sequences, step)
        placed = (position >= 0) & (position < positions)
    if across_cos_ptr is not None:
        position = step // image_width
        _rotate(
            x_ptr + 2 * half, y_ptr + 2 * half, across_cos_ptr, across_sin_ptr, step % image_width,
            inside, placed, half, x_stride, y_stride, TRANSPOSED, HEADS, COLS,
        )  # fmt: skip
    _rotate(
        x_ptr, y_ptr, table_ptr, sin_ptr, position,
        inside, placed, half, x_stride, y_stride, TRANSPOSED, HEADS, COLS,
    )  # fmt: skip
    if COPIED:
        col = 2 * half + tl.arange(0, COPIED)[None, :]
        for nth in tl.static_range(HEADS):
            copied = tl.load(x_ptr + nth * x_stride + col, inside & (col < width))
            tl.store(y_ptr + nth * y_stride + col, copied, inside & (col < width))


def rotate(
    x: Tensor,
    y: Tensor,
    table: Tensor,
    sin: Tensor | None,
    across_cos: Tensor | None,
    across_sin: Tensor | None,
    starts: Tensor | None,
    image_width: int,
    transposed: bool,
) -> None:
    """Fill `y`. Its tokens, the heads of `x` and all the other tensors are contiguous.

    Both are [steps, batch, heads, width], but packed sequences have no batch and images put it
    first.
    """
    heads, width = x.shape[-2:]
    if starts is not None:
        steps, batch = x.shape[0], 1
        strides = x.stride(0), 0, x.stride(1), y.stride(0), 0
    else:
        step, sample = (0, 1) if across_cos is None else (1, 0)
        steps, batch = x.shape[step], x.shape[sample]
        strides = x.stride(step), x.stride(sample), x.stride(2), y.stride(step), y.stride(sample)
    rotated, together = table.shape[-1], min(heads & -heads, 4)  # divides the heads
    block = max(1, 2048 // power_of_two_above(width))
    copied = 0 if across_cos is not None else width - rotated
    groups = heads // together
    rows, sequences = steps * batch * groups, 0 if starts is None else starts.shape[0] - 1
    _rope(
        (ceil_div(rows, block),), x, y, table, sin, across_cos, across_sin, starts,
        rows, batch, groups, table.shape[0], sequences, image_width, rotated // 2, width, *strides,
        TRANSPOSED=transposed, ROWS=block, HEADS=together,
        COLS=power_of_two_above(rotated // 2), COPIED=copied and power_of_two_above(copied),
    )  # fmt: skip
