"""Device code that kernels share for reading memory."""

import triton
import triton.language as tl


@triton.jit
def read(pointer, at, mask):
    """Values in float32, and zeros where the mask is false."""
    return tl.load(pointer + at, mask, other=0.0).to(tl.float32)


@triton.jit
def from_the_end():
    """The program's number, backwards, to meet what the kernel before left in the L2 cache."""
    return tl.num_programs(0) - 1 - tl.program_id(0)
