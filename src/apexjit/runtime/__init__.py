"""Compiles, caches and launches Triton kernels, and decides when to. Knows no operator.

The names here import no Triton. `kernel`, `compiler`, `probe` and the device code do, so only
`apexjit.kernels` imports them up front.
"""

from apexjit.runtime.backend import (
    KernelError,
    diagnose,
    fallback,
    forced_backend,
    kernels_forced,
    use_kernels,
)

__all__ = ["KernelError", "diagnose", "fallback", "forced_backend", "kernels_forced", "use_kernels"]
