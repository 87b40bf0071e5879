"""Adds to a trace from torch's profiler what `parse` needs to name modules and layers."""

from typing import Any

from apexjit.profiling.inputs import HOW_TO_RECORD
from apexjit.profiling.markers import mark_everything, mark_function


def init() -> None:
    """From now on, record modules, NVTX ranges and apexjit's operators in torch's profiler."""
    mark_everything()
    print(f"apex.pyprof reads torch's profiler, not nvprof. {HOW_TO_RECORD}")


def add_wrapper(mod: Any, fn_name: str) -> None:
    """Record one more function of a module, class or object, with its arguments' shapes."""
    mark_function(mod, fn_name)
