"""Copies between 16-bit weights and their float32 masters, with a checksum for each chunk."""

import triton
import triton.language as tl

from apexjit.runtime.chunks import CHUNK, address, load, locate, store
from apexjit.runtime.kernel import kernel


@triton.jit
def _bits(halves):
    return halves.to(tl.int16, bitcast=True).to(tl.int32)


@triton.jit
def _checksum(halves):
    lane = tl.arange(0, CHUNK)
    mixed = (_bits(halves) + (lane << 16)) * 0x2C1B3C6D
    return tl.sum((mixed ^ (mixed >> 15)).to(tl.int64) * (2 * lane + 1)).to(tl.int32)


@triton.jit
def _record(chunks, tensor, checksums, starts):
    """Where this program's checksum is kept."""
    chunk = tl.load(chunks + tl.program_id(0).to(tl.int64) * 3 + 1)
    return checksums + tl.load(starts + tensor) + chunk


@kernel
def publish(chunks, skip, halves, masters, checksums, starts, VECTORIZED: tl.constexpr):
    tensor, at, mask = locate(chunks, skip, VECTORIZED)
    half = load(masters, tensor, at, mask, VECTORIZED).to(halves.dtype.element_ty)
    store(halves, tensor, at, mask, half, VECTORIZED)
    tl.store(_record(chunks, tensor, checksums, starts), _checksum(half))


@kernel
def adopt(chunks, skip, halves, masters, checksums, starts, VECTORIZED: tl.constexpr):
    tensor, at, mask = locate(chunks, skip, VECTORIZED)
    record = _record(chunks, tensor, checksums, starts)
    recorded = tl.load(record)
    half = tl.load(address(halves, tensor, VECTORIZED) + at, mask, other=0.0)
    checksum = _checksum(half)
    if checksum != recorded:
        master = load(masters, tensor, at, mask, VECTORIZED)
        agrees = _bits(master.to(half.dtype)) == _bits(half)
        store(masters, tensor, at, mask, tl.where(agrees, master, half.to(tl.float32)), VECTORIZED)
        tl.debug_barrier()  # every warp must have read the record before one replaces it
        tl.store(record, checksum)
