"""Finds out, with one small kernel, which way of launching works on a GPU."""

from collections.abc import Callable

import torch
import triton.language as tl

from apexjit.runtime import driver
from apexjit.runtime.backend import Route
from apexjit.runtime.kernel import kernel, last_line

_GRID, _START, _STEP, _CONSTANTS = (2,), 3, 0.5, {"BLOCK": 32}


@kernel
def _ramp(out_ptr, start, absent_ptr, step, BLOCK: tl.constexpr):
    """Has one argument of each kind, so that a change in Triton's calling convention shows."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, start + at * step)


def _launch_directly(out: torch.Tensor) -> None:
    function = _ramp.load((out, _START, None, _STEP), _CONSTANTS)
    function.launch(_GRID, (out.data_ptr(), _START, _STEP))


def _launch_through_triton(out: torch.Tensor) -> None:
    _ramp.launch_through_triton(_GRID, (out, _START, None, _STEP), _CONSTANTS)


def _failure(launch: Callable[[torch.Tensor], None], device: int) -> str | None:
    try:
        with driver.aside(device):  # the first use may come in the middle of a graph capture
            out = torch.zeros(64, dtype=torch.float32, device=f"cuda:{device}")
            launch(out)
            seen = out.to("cpu", non_blocking=True)
    except Exception as error:
        return last_line(error)
    expected = [_START + i * _STEP for i in range(len(seen))]
    return None if seen.tolist() == expected else "a test kernel gave a wrong result"


def try_launchers(device: int) -> Route:
    if (direct := _failure(_launch_directly, device)) is None:
        return Route("direct")
    if (public := _failure(_launch_through_triton, device)) is None:
        return Route("triton", f"the direct launch failed ({direct})")
    return Route("torch", f"the direct launch failed ({direct}), and so did Triton's ({public})")
