"""Where a step's time goes, operator by operator, from torch's profiler."""

from apex.pyprof import nvtx
from apexjit.profiling.report import Report, profile

__all__ = ["Report", "nvtx", "profile"]
