from apex.pyprof.nvtx.nvmarker import add_wrapper as wrap
from apex.pyprof.nvtx.nvmarker import init

__all__ = ["init", "wrap"]
