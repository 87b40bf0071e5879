"""Measures what a device can do at best, since no table of data sheets knows every one."""

import time
from collections.abc import Callable
from functools import cache, partial
from typing import Literal

import torch

from apexjit.profiling.costs import Cost

Bound = Literal["memory", "compute"]

_COPIED_BYTES = 2**27  # more than a cache holds
_SIDES = (128, 256, 512, 1024, 2048, 4096)
_LONG_ENOUGH = 0.005  # seconds for one product; some CPUs would take minutes over the largest
_PRODUCT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def floor(cost: Cost, device: torch.device, tensor_cores: bool) -> tuple[float, Bound] | None:
    """The fewest seconds that this work could take and what sets them, if that can be measured."""
    floors: list[tuple[float, Bound]] = [(cost.bytes / bytes_per_second(device), "memory")]
    if (dtype := cost.product_dtype) is not None:
        if dtype not in _PRODUCT_DTYPES:
            return None
        if tensor_cores and dtype is torch.float32:  # TF32, which has half the rate of float16
            rate = flops_per_second(device, torch.float16) / 2
        else:
            rate = flops_per_second(device, dtype)
        floors.append((cost.flops / rate, "compute"))
    return max(floors)


@cache
def bytes_per_second(device: torch.device) -> float:
    """Read and written, in a large copy."""
    source, target = torch.ones(2, _COPIED_BYTES // 4, dtype=torch.float32, device=device)
    return 2 * source.nbytes / _best_seconds(partial(target.copy_, source), device)


@cache
def flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    """In a large matrix product."""
    best, generator = 0.0, torch.Generator(device)  # the program's own is left alone
    for side in _SIDES:
        a, b, out = torch.randn(3, side, side, dtype=dtype, device=device, generator=generator)
        # With `out`, autocast does not interfere.
        seconds = _best_seconds(partial(torch.mm, a, b.t(), out=out), device)
        best = max(best, 2 * side**3 / seconds)
        if seconds > _LONG_ENOUGH:
            break
    return best


def seconds_of(run: Callable[[], object], device: torch.device | None, calls: int = 1) -> float:
    """The mean time of a call, up to the end of the work that it queued on `device`."""
    wait = partial(torch.cuda.synchronize, device) if device and device.type == "cuda" else tuple
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait()
    return (time.perf_counter() - start) / calls


def _best_seconds(run: Callable[[], object], device: torch.device) -> float:
    calls = 10 if device.type == "cuda" else 1  # to hide the wait
    return min(seconds_of(run, device, calls) for _ in range(4))
