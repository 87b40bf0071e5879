"""Say which CUDA the driver's library supports. This starts no CUDA context."""

import ctypes
import json
import sys

library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
number = ctypes.c_int()
if library.cuDriverGetVersion(ctypes.byref(number)) == 0:
    major, minor = divmod(number.value // 10, 100)
    print("\n@apexjit " + json.dumps({"cuda": f"{major}.{minor}"}))
