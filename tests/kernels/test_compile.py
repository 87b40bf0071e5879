import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import apexjit.kernels

pytest.importorskip("triton")

FAMILIES = [module.name for module in pkgutil.iter_modules(apexjit.kernels.__path__)]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_kernel_compiles_for_each_architecture_without_a_c_compiler(family):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "PATH": ""}
    script = Path(__file__).with_name("compile_examples.py")
    command = [sys.executable, "-W", "error::UserWarning", script, family]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
