"""The device side of the walker: how a list kernel finds, reads and writes its chunk."""

import triton
import triton.language as tl

from apexjit.runtime import plan
from apexjit.runtime.kernel import kernel

CHUNK = tl.constexpr(plan.CHUNK)
VECTOR = tl.constexpr(plan.VECTOR)


@triton.jit
def locate(chunks, skip, VECTORIZED: tl.constexpr):
    """This program's tensor, its element offsets there, and their mask, which `skip` empties."""
    row = chunks + tl.program_id(0).to(tl.int64) * 3
    elements = tl.load(row + 2)
    if skip is not None:
        elements = tl.where(tl.load(skip) != 0, 0, elements)
    if VECTORIZED:
        elements = elements // VECTOR * VECTOR  # shows the compiler that no vector is cut
    lane = tl.arange(0, CHUNK)
    return tl.load(row), tl.load(row + 1).to(tl.int64) * CHUNK + lane, lane < elements


@triton.jit
def address(table, tensor, VECTORIZED: tl.constexpr):
    """A table holds 64-bit addresses but is passed with the dtype that they point to."""
    pointer = tl.load(table.to(tl.pointer_type(tl.int64)) + tensor).to(table.dtype)
    if VECTORIZED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def load(table, tensor, at, mask, VECTORIZED: tl.constexpr):
    """The chunk in float32, with zeros past its end."""
    return tl.load(address(table, tensor, VECTORIZED) + at, mask, other=0.0).to(tl.float32)


@triton.jit
def store(table, tensor, at, mask, values, VECTORIZED: tl.constexpr):
    tl.store(address(table, tensor, VECTORIZED) + at, values, mask)


@triton.jit
def scalar(value, dtype: tl.constexpr = tl.float32):
    """A number that the caller gave either as such or as a one-element tensor."""
    number = value
    if isinstance(value, float):  # only in the interpreter, which leaves floats as they are
        number = tl.full([], value, tl.float32)
    if number.dtype.is_ptr():
        number = tl.load(number)
    return number.to(dtype)


@triton.jit
def not_finite(values):
    return (tl.abs(values) < float("inf")) == 0  # Triton 3.0's interpreter has no `~` on booleans


@triton.jit
def raise_flag(flag, where):
    """Set a one-element tensor, if there is one, to 1 if `where` is true anywhere."""
    if flag is not None:  # noqa: SIM102  (this test is made while compiling)
        # Not as the store's mask: Triton 3.0's interpreter takes a false scalar for no mask.
        if tl.max(where.to(tl.int32)) > 0:
            tl.store(flag, 1)


@triton.jit
def largest(values):
    """`tl.max`, except that a NaN is not passed over."""
    return tl.where(tl.max((values != values).to(tl.int32)) > 0, float("nan"), tl.max(values))


@triton.jit
def report(partials, which, value):
    """Hand in this chunk's share of the operation's reduction number `which`."""
    tl.store(partials + which * tl.num_programs(0) + tl.program_id(0), value)


@kernel(counters=["programs", "tensors"])
def combine(spans, partials, results, programs, tensors, MAX: tl.constexpr):
    """Reduce each tensor's shares in a fixed order, so that results never vary between runs."""
    row, which = spans + tl.program_id(0) * 3, tl.program_id(1)
    stop = tl.load(row + 2)
    total = tl.zeros([CHUNK], tl.float32)
    for start in range(tl.load(row + 1), stop, CHUNK):
        at = start + tl.arange(0, CHUNK)
        shares = tl.load(partials + which * programs + at, at < stop, other=0.0)
        total = tl.maximum(total, shares, tl.PropagateNan.ALL) if MAX else total + shares
    tl.store(results + which * tensors + tl.load(row), largest(total) if MAX else tl.sum(total))
