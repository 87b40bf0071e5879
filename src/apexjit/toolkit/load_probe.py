"""Import torch, then each compiled file of an unpacked wheel. Exit with 1 if any fails.

Runs in the target interpreter, so it keeps to Python 3.6 and the standard library.
Usage: load_probe.py FOLDER FILE...
"""

import ctypes
import importlib
import importlib.util
import mmap
import os
import sys
import traceback


def load(folder: str, file: str) -> None:
    """Load by path: the package's __init__ may need dependencies that are not installed yet."""
    path = os.path.join(folder, file)
    name = file.partition(".")[0].replace(os.sep, ".")
    with open(path, "rb") as opened:
        contents = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    spec = importlib.util.spec_from_file_location(name, path)
    if spec and spec.loader and contents.find(os.fsencode("PyInit_" + name.split(".")[-1])) >= 0:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
    else:
        ctypes.CDLL(path)  # As torch.ops.load_library does.


def loads(folder: str, file: str) -> bool:
    try:
        load(folder, file)
    except BaseException as error:
        # Neither is the build's fault: dependencies come later, and a build machine has no driver.
        if isinstance(error, ModuleNotFoundError) or "libcuda.so.1: cannot open" in str(error):
            print(f"Could not try all of {file}: {error}")
            return True
        traceback.print_exc()
        return False
    return True


def main(folder: str, *files: str) -> None:
    own = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [folder, *(each for each in sys.path if each != own)]
    importlib.import_module("torch")
    for file in files:
        # A process each, since the CPU and CUDA builds of a library may register the same names.
        if os.fork() == 0:
            os._exit(0 if loads(folder, file) else 1)
        _, status = os.wait()
        if os.WIFSIGNALED(status):
            sys.exit(f"Importing {file} crashed with signal {os.WTERMSIG(status)}.")
        if status:
            sys.exit(f"Importing {file} failed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
