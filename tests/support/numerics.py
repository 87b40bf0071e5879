"""Comparing results with a float64 oracle."""

import torch

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
FLOATS = [F32, F16, BF16, F64]

# One unit in the last place for 16-bit results (the interpreter truncates to bfloat16 instead of
# rounding), and room for a reduction's rounding in the wider ones.
TOLERANCE = {F16: 2**-10, BF16: 2**-7, F32: 1e-5, F64: 1e-12}


def assert_matches(got, oracle, precision=None):
    """Each element is within tolerance, relative to its own size plus the typical one."""
    assert got.shape == oracle.shape
    oracle = oracle.detach().to(got.device, F64)
    tolerance = TOLERANCE[precision or got.dtype]
    finite = oracle[oracle.isfinite()]
    typical = finite.square().mean().sqrt().item() if finite.numel() else 0
    smallest = 2**-24 if got.dtype is F16 else 0
    torch.testing.assert_close(
        got.detach().double(),
        oracle,
        rtol=tolerance,
        atol=tolerance * typical + smallest,
        equal_nan=True,
    )
