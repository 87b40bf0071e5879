"""Compile the kernels that an example launches, with no GPU, and print what each needs on sm_90.

    python tests/kernels/compile_examples.py norm [ARCH ...]

`examples/<family>.py` calls operators on CPU tensors; nothing runs, so outputs are garbage. It
must reach every kernel in `apexjit/kernels/<family>.py`.
"""

import importlib
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from packaging.version import Version

from apexjit.runtime import backend
from apexjit.runtime.kernel import Kernel

ARCHS = [80, 90, 100] if Version(triton.__version__) >= Version("3.3") else [80, 90]
CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


def resources(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([CUOBJDUMP, "-res-usage", file.name], text=True)
    return re.search(r"REG:\d+ STACK:\d+", usage)[0]  # a stack means that registers have spilled


def main(family, *archs):
    reached = set()

    def compile_instead(kernel, grid, args, constants):
        reached.add(kernel)
        for arch in map(int, archs or ARCHS):
            binary = kernel.compile(arch, args, constants)
            if arch == 90:
                print(kernel.name, constants, resources(binary.cubin))

    Kernel.launch_through_triton = compile_instead
    backend.INTERPRETING = True
    with backend.forced_backend("triton"):
        runpy.run_path(str(Path(__file__).parent / "examples" / f"{family}.py"))
    names = vars(importlib.import_module(f"apexjit.kernels.{family}"))
    if missed := [k.name for k in names.values() if isinstance(k, Kernel) and k not in reached]:
        sys.exit(f"The example never launches {missed}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
