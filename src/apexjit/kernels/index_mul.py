"""`table[index] * factor`, and its gradients.

The table's gradient is a sum over the rows that share an index. Atomics would add them in a
different order each time, so the rows are sorted by index and cut into runs of equal length, which
keeps the work even however skewed the indices are. A sum that lies within one run is stored at
once; one that crosses runs leaves a float32 piece in each, for a second kernel to add up.
"""

import os

import torch
import triton
import triton.language as tl
from torch import Tensor

from apexjit.runtime.kernel import ceil_div, kernel, multiprocessors, power_of_two_above
from apexjit.runtime.memory import read

_WIDEST, _FORWARD_BYTES, _BACKWARD_BYTES, _PROGRAMS_PER_SM, _SHORTEST_RUN = 256, 8192, 2048, 8, 8

# Up to about this many rows, comparing every pair takes the GPU less time than torch's sort takes
# the host.
_MOST_ROWS_TO_COUNT = 20_000

# Triton drops assertions without this option, which its older interpreters refuse.
_KEEP_ASSERTS = {} if os.environ.get("TRITON_INTERPRET") == "1" else {"debug": True}


@triton.jit
def _read_index(index_ptr, row, rows, entries):
    """Counts negative indices from the end, and gives -1 for those out of range."""
    index = tl.load(index_ptr + row, row < rows, other=0).to(tl.int64)
    index = tl.where(index < 0, index + entries, index)
    valid = (index >= 0) & (index < entries)
    tl.device_assert(valid, "index_mul_2d: index out of bounds")
    return tl.where(valid, index, -1)


@kernel(counters=["rows", "entries"])
def _forward(
    table_ptr, factor_ptr, index_ptr, y_ptr, rows, entries, width,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(width, COLS)
    row = program // strips * ROWS + tl.arange(0, ROWS)[:, None]
    col = program % strips * COLS + tl.arange(0, COLS)[None, :]
    at, mask = row * width + col, (row < rows) & (col < width)
    # Only the table is read more than once, so the cache is left to it.
    factor = tl.load(factor_ptr + at, mask, other=0.0, eviction_policy="evict_first")
    index = _read_index(index_ptr, row, rows, entries)
    entry_ptr = table_ptr + index * width + col
    entry = tl.load(entry_ptr, mask & (index >= 0), other=0.0, eviction_policy="evict_last")
    tl.store(y_ptr + at, entry.to(tl.float32) * factor.to(tl.float32), mask, cache_modifier=".cs")


@kernel(counters=["rows", "entries"])
def _sort_keys(index_ptr, keys_ptr, rows, entries, ROWS: tl.constexpr):
    """A key is its index plus one, unsigned. Only equal keys need to sort together."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tl.store(keys_ptr + row, _read_index(index_ptr, row, rows, entries) + 1, row < rows)


@triton.jit
def _rank(key, row, rows):
    """One number that orders by key and then by row. Below 2^15 rows, a short key needs 32 bits."""
    if key.dtype == tl.int16:
        return tl.where(row < rows, key.to(tl.int32) * rows + row, 2**30)
    else:
        return tl.where(row < rows, key.to(tl.int64) * rows + row, 2**62)


@kernel(counters=["rows"])
def _sort_by_counting(
    keys_ptr, sorted_ptr, order_ptr, rows, ROWS: tl.constexpr, OTHERS: tl.constexpr
):
    """A row's place is the number of rows that sort before it."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    key = tl.load(keys_ptr + row, row < rows)
    rank, before = _rank(key, row, rows), tl.zeros([ROWS, OTHERS], tl.int32)
    for start in range(0, rows, OTHERS):
        other = start + tl.arange(0, OTHERS)[None, :]
        before += (_rank(tl.load(keys_ptr + other, other < rows), other, rows) < rank).to(tl.int32)
    place = tl.sum(before, 1)[:, None]
    tl.store(sorted_ptr + place, key, row < rows)
    tl.store(order_ptr + place, row, row < rows)


@kernel(counters=["rows"])
def _zero(matrix_ptr, rows, width, TILE: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    tl.store(matrix_ptr + at, 0.0, at < tl.cast(rows, tl.int64) * width)


@triton.jit
def _key(keys_ptr, place, rows):
    """The index at a place in the sorted order, or -1 beyond its ends."""
    key = tl.load(keys_ptr + place, (place >= 0) & (place < rows), other=0).to(tl.int64)
    if keys_ptr.dtype.element_ty == tl.int16:
        key &= 0xFFFF
    return key - 1


@kernel(counters=["rows", "length"])
def _backward(
    dy_ptr, table_ptr, factor_ptr, keys_ptr, order_ptr, dtable_ptr, dfactor_ptr, pieces_ptr,
    rows, length, width, RUNS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """`pieces` is [runs, 2, width]: the sum that a run took over, and the last that it began."""
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(width, COLS)
    run = program // strips * RUNS + tl.arange(0, RUNS)[:, None]
    col = program % strips * COLS + tl.arange(0, COLS)[None, :]
    place = run * length
    inherited, key = _key(keys_ptr, place - 1, rows), _key(keys_ptr, place, rows)
    row = tl.load(order_ptr + place, place < rows, other=0)
    first, total = tl.zeros([RUNS, COLS], tl.float32), tl.zeros([RUNS, COLS], tl.float32)
    for _ in range(length):
        place += 1
        next_key = _key(keys_ptr, place, rows)
        next_row = tl.load(order_ptr + place, place < rows, other=0)
        at, mask = row * width + col, (key >= 0) & (col < width)
        dy = read(dy_ptr, at, mask)
        total += dy * read(factor_ptr, at, mask)
        if dfactor_ptr is not None:
            tl.store(dfactor_ptr + at, dy * read(table_ptr, key * width + col, mask), mask)
        ends = next_key != key
        tl.store(dtable_ptr + key * width + col, total, mask & ends & (key != inherited))
        first = tl.where(key == inherited, total, first)
        total = tl.where(ends, 0.0, total)
        key, row = next_key, next_row
    mask = (run * length < rows) & (col < width)
    tl.store(pieces_ptr + 2 * run * width + col, first, mask)
    tl.store(pieces_ptr + (2 * run + 1) * width + col, total, mask)


@kernel(counters=["rows", "length"])
def _join_pieces(
    keys_ptr, pieces_ptr, dtable_ptr, rows, length, width, RUNS: tl.constexpr, COLS: tl.constexpr
):
    """Each program finishes the sum that its run began and did not end, if there is one."""
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(width, COLS)
    run, col = program // strips, program % strips * COLS + tl.arange(0, COLS)
    key = _key(keys_ptr, (run + 1) * length - 1, rows)
    began = key != _key(keys_ptr, run * length - 1, rows)
    if (key >= 0) & began & (key == _key(keys_ptr, (run + 1) * length, rows)):
        first = read(pieces_ptr, (2 * run + 1) * width + col, col < width)
        rest = tl.zeros([RUNS, COLS], tl.float32)
        while _key(keys_ptr, (run + 1) * length, rows) == key:
            later = run + 1 + tl.arange(0, RUNS)[:, None]
            mask = (_key(keys_ptr, later * length, rows) == key) & (col[None, :] < width)
            rest += read(pieces_ptr, 2 * later * width + col[None, :], mask)
            run += RUNS
        tl.store(dtable_ptr + key * width + col, first + tl.sum(rest, 0), col < width)


def _tile(tensor: Tensor, nbytes: int) -> tuple[int, int, int]:
    """The rows and columns of a tile of `nbytes`, and how many tiles lie side by side."""
    cols = min(power_of_two_above(tensor.shape[1]), _WIDEST)
    return nbytes // tensor.element_size() // cols, cols, ceil_div(tensor.shape[1], cols)


def forward(table: Tensor, factor: Tensor, index: Tensor, y: Tensor) -> None:
    """Fill `y`. All tensors are contiguous, and none is empty."""
    rows, width = y.shape
    block, cols, strips = _tile(y, _FORWARD_BYTES)
    _forward(
        (ceil_div(rows, block) * strips,), table, factor, index, y, rows, len(table), width,
        ROWS=block, COLS=cols, **_KEEP_ASSERTS,
    )  # fmt: skip


def _sorted(index: Tensor, entries: int) -> tuple[Tensor, Tensor]:
    """The keys in order, and the row of each."""
    rows = len(index)
    # A radix sort makes a pass for each byte of the keys.
    narrow = torch.int16 if entries < 2**16 else torch.int32 if entries < 2**31 else torch.int64
    keys = index.new_empty(rows, dtype=narrow)
    _sort_keys((ceil_div(rows, 1024),), index, keys, rows, entries, ROWS=1024, **_KEEP_ASSERTS)
    if rows > _MOST_ROWS_TO_COUNT:
        return keys.sort(stable=True)
    results = torch.empty_like(keys), keys.new_empty(rows, dtype=torch.int64)
    _sort_by_counting((ceil_div(rows, 16),), keys, *results, rows, ROWS=16, OTHERS=256)
    return results


def backward(
    dy: Tensor, table: Tensor, factor: Tensor, index: Tensor, dtable: Tensor, dfactor: Tensor | None
) -> None:
    """Fill `dtable`, and `dfactor` if it is given. Otherwise as `forward`."""
    (rows, width), entries = dy.shape, len(table)
    _zero((ceil_div(dtable.numel(), 4096),), dtable, entries, width, TILE=4096)
    keys, order = _sorted(index, entries)

    block, cols, strips = _tile(dy, _BACKWARD_BYTES)
    resident = max(1, multiprocessors(dy.device) * _PROGRAMS_PER_SM // strips)
    length = max(_SHORTEST_RUN, ceil_div(rows, resident * block))
    runs = ceil_div(rows, length)
    pieces = dy.new_empty(runs, 2, width, dtype=torch.float32)
    sizes = rows, length, width
    _backward(
        (ceil_div(runs, block) * strips,), dy, table, factor, keys, order, dtable, dfactor, pieces,
        *sizes, RUNS=block, COLS=cols,
    )  # fmt: skip
    _join_pieces(
        ((runs - 1) * strips,), keys, pieces, dtable, *sizes,
        RUNS=16, COLS=cols, num_warps=ceil_div(cols, 64),
    )  # fmt: skip
