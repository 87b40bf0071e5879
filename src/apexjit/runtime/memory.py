"""Device code that kernels share for reading memory."""

import triton
import triton.language as tl


@triton.jit
def read(pointer, at, mask):
    """Values in float32, and zeros where the mask is false."""
    return tl.load(pointer + at, mask, other=0.0).to(tl.float32)
