"""Runs a test on each path that this machine has: the twin, and the kernels.

Without a GPU the kernels run in Triton's interpreter.
"""

import importlib.util
import os
import shutil
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from support.interpreter import use_interpreter

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
if HAS_TRITON and not HAS_GPU:
    use_interpreter()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# name: (device, backend)
PATHS = {"cpu": ("cpu", "auto"), "interpreter": ("cpu", "triton"), "cuda": ("cuda", "triton")}
GPU_PATHS = ["cuda"] if HAS_GPU else []
KERNEL_PATHS = GPU_PATHS or (["interpreter"] if HAS_TRITON else [])


def _take_path(request):
    from apexjit.runtime import forced_backend

    device, backend = PATHS[request.param]
    with forced_backend(backend):
        yield torch.device(device, 0 if device == "cuda" else None)


@pytest.fixture(params=["cpu", *KERNEL_PATHS])
def device(request):
    """The twin on the CPU, then the kernels at every size."""
    yield from _take_path(request)


@pytest.fixture(params=KERNEL_PATHS)
def kernel_device(request):
    """The kernels alone."""
    yield from _take_path(request)


@pytest.fixture(params=["cpu", *GPU_PATHS])
def real_device(request):
    """As `device`, without the slow interpreter."""
    yield from _take_path(request)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _forget_amp():
    """amp's state is process-wide, and O1 leaves autocast on."""
    yield
    if amp := sys.modules.get("apex.amp"):
        amp._amp_state.reset()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("compiler") and not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
