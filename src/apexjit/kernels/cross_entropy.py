"""Cross-entropy with label smoothing: forward reads the logits once, backward once more.

Rows of an odd length, such as GPT-2's 50,257, start at any address. So a long row is taken as an
aligned body, moved in vectors, and the few elements at its two edges.
"""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from apexjit.kernels.softmax import accumulate, exp
from apexjit.runtime.kernel import ceil_div, kernel, power_of_two_above
from apexjit.runtime.memory import from_the_end


@triton.jit
def _body(first, classes, ALIGN: tl.constexpr):
    """The body's offset in the tensor, its first column, and its length."""
    offset = (first + ALIGN - 1) // ALIGN * ALIGN
    lead = (offset - first).to(tl.int32)
    if ALIGN == 1:  # the same, in a form whose alignment the compiler can see
        offset, length = first, classes + tl.zeros_like(lead)
    else:
        length = (classes - lead) // ALIGN * ALIGN
    return offset, lead, length


@triton.jit
def _edges(lead, length, ALIGN: tl.constexpr):
    """The columns before the body, then those after it, running on past the end of the row."""
    col = tl.arange(0, 2 * ALIGN)[None, :]
    return tl.where(col < lead[:, None], col, col + length[:, None])


@triton.jit
def _labels(labels_ptr, row, rows, classes, padding):
    """Each row's label, whether that names a class, and whether the row has a loss."""
    label = tl.load(labels_ptr + row, row < rows, other=0).to(tl.int64)
    known = (label >= 0) & (label < classes)
    counted = known if padding is None else label != padding
    return label, known, counted & (row < rows)


@triton.jit
def _take(pointers, mask, peak, total, logit_sum):
    x = tl.load(pointers, mask, other=-float("inf")).to(tl.float32)
    peak, total = accumulate(x, peak, total)
    return peak, total, logit_sum + tl.sum(tl.where(mask, x, 0.0), 1)


@kernel(counters=["rows", "padding"])
def _forward(
    x_ptr, labels_ptr, losses_ptr, peak_ptr, excess_ptr, rows, classes, padding, smoothing,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    label, known, counted = _labels(labels_ptr, row, rows, classes, padding)
    wanted = (row < rows if padding is None else counted)[:, None]
    first = row * classes
    target = tl.load(x_ptr + first + label, counted & known, other=float("nan")).to(tl.float32)
    offset, lead, length = _body(first, classes, ALIGN)
    peak = tl.full([ROWS], -float("inf"), tl.float32)
    total, logit_sum = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for start in range(0, classes, COLS):
        col = start + tl.arange(0, COLS)[None, :]
        pointers, mask = x_ptr + offset[:, None] + col, wanted & (col < length[:, None])
        peak, total, logit_sum = _take(pointers, mask, peak, total, logit_sum)
    if ALIGN > 1:
        edge = _edges(lead, length, ALIGN)
        pointers, mask = x_ptr + first[:, None] + edge, wanted & (edge < classes)
        peak, total, logit_sum = _take(pointers, mask, peak, total, logit_sum)
    excess = tl.log(total)
    smoothed = tl.where(smoothing == 0, 0.0, smoothing * (peak - logit_sum / classes))
    loss = excess + (1 - smoothing) * (peak - target) + smoothed
    tl.store(losses_ptr + row, tl.where(counted, loss, 0.0), row < rows)
    tl.store(peak_ptr + row, peak, row < rows)
    tl.store(excess_ptr + row, excess, row < rows)


@triton.jit
def _write_gradient(
    x_ptr, dx_ptr, at, inside, is_label, counted, dloss, peak, excess, smoothing, classes
):
    x = tl.load(x_ptr + at, inside & counted[:, None]).to(tl.float32)
    spread = smoothing / classes
    target = tl.where(is_label, 1 - smoothing + spread, spread)
    dx = dloss[:, None] * (exp(x - peak[:, None] - excess[:, None]) - target)
    tl.store(dx_ptr + at, tl.where(counted[:, None], dx, 0.0), inside)


@kernel(counters=["rows", "tiles", "padding", "dloss_stride"])
def _backward(
    x_ptr, labels_ptr, dloss_ptr, peak_ptr, excess_ptr, dx_ptr,
    rows, classes, tiles, dloss_stride, padding, smoothing,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    block, tile = from_the_end() // tiles, from_the_end() % tiles
    row = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    label, known, counted = _labels(labels_ptr, row, rows, classes, padding)
    dloss = tl.load(dloss_ptr + row * dloss_stride, row < rows).to(tl.float32)
    label, dloss = label.to(tl.int32), tl.where(known, dloss, float("nan"))
    peak, excess = tl.load(peak_ptr + row, row < rows).to(tl.float32), tl.zeros([ROWS], tl.float32)
    if excess_ptr is not None:
        excess = tl.load(excess_ptr + row, row < rows)
    first, present = row * classes, (row < rows)[:, None]
    offset, lead, length = _body(first, classes, ALIGN)
    col = tile * COLS + tl.arange(0, COLS)[None, :]
    _write_gradient(
        x_ptr, dx_ptr, offset[:, None] + col, present & (col < length[:, None]),
        col == (label - lead)[:, None], counted, dloss, peak, excess, smoothing, classes,
    )  # fmt: skip
    if ALIGN > 1:  # noqa: SIM102 (only this test is decided at compile time)
        if tile == 0:
            edge = _edges(lead, length, ALIGN)
            _write_gradient(
                x_ptr, dx_ptr, first[:, None] + edge, present & (edge < classes),
                edge == label[:, None], counted, dloss, peak, excess, smoothing, classes,
            )  # fmt: skip


@cache
def _shape(classes: int, element_size: int) -> dict[str, int]:
    """32 logits a thread, and a single warp for short rows, whose sums then need no barrier."""
    cols = min(power_of_two_above(classes), 4096)
    plain = classes * element_size % 16 == 0 or classes < 256  # aligned, or edges are not worth it
    rows, warps = min(max(1, 1024 // cols), 32), max(1, cols // 1024)
    return {"ALIGN": 1 if plain else 16, "ROWS": rows, "COLS": cols, "num_warps": warps}


def forward(
    x: Tensor,
    labels: Tensor,
    losses: Tensor,
    peak: Tensor,
    excess: Tensor,
    smoothing: float,
    padding: int | None,
) -> None:
    """Fill `losses`, `peak` and `excess`. All tensors are contiguous."""
    rows, classes = x.shape
    shape = _shape(classes, x.element_size())
    _forward(
        (ceil_div(rows, shape["ROWS"]),), x, labels, losses, peak, excess,
        rows, classes, padding, smoothing, **shape,
    )  # fmt: skip


def backward(
    dloss: Tensor,
    x: Tensor,
    labels: Tensor,
    peak: Tensor,
    excess: Tensor | None,
    dx: Tensor,
    smoothing: float,
    padding: int | None,
) -> None:
    """Fill `dx`. All tensors but `dloss` are contiguous."""
    rows, classes = x.shape
    shape = _shape(classes, x.element_size())
    tiles = ceil_div(classes, shape["COLS"])
    _backward(
        (ceil_div(rows, shape["ROWS"]) * tiles,), x, labels, dloss, peak, excess, dx,
        rows, classes, tiles, dloss.stride(0), padding, smoothing, **shape,
    )  # fmt: skip
