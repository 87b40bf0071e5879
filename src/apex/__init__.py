"""NVIDIA Apex's interface, provided by apexjit. Independent of NVIDIA."""

import importlib
import warnings
from types import ModuleType

import torch

from apexjit import __version__
from apexjit.installation import check_installation

check_installation(torch.__version__)

# ruff: noqa: E402
from apex import amp, fp16_utils, multi_tensor_apply, normalization, optimizers, transformer
from apex.contrib import optimizers as _contrib_optimizers  # noqa: F401  (reachable, as in Apex)

if torch.distributed.is_available():
    from apex import parallel

__all__ = [
    "DeprecatedFeatureWarning",
    "__version__",
    "amp",
    "check_cudnn_version_and_warn",
    "deprecated_warning",
    "fp16_utils",
    "multi_tensor_apply",
    "normalization",
    "optimizers",
    "parallel",
    "transformer",
]


def __getattr__(name: str) -> ModuleType:
    if name == "pyprof":  # reachable, as in Apex, but slow to import
        return importlib.import_module("apex.pyprof")
    raise AttributeError(f"module 'apex' has no attribute {name!r}")


class DeprecatedFeatureWarning(FutureWarning):
    """The category of `deprecated_warning`."""


def deprecated_warning(msg: str) -> None:
    """Warn once for the whole job: on rank 0, or when there is no process group."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not distributed or torch.distributed.get_rank() == 0:
        warnings.warn(msg, DeprecatedFeatureWarning, stacklevel=2)


def check_cudnn_version_and_warn(global_option: str, required_cudnn_version: int) -> bool:
    """Whether cuDNN is at least that version. If not, warn that the option needs it."""
    found = torch.backends.cudnn.version()
    if found is not None and found >= required_cudnn_version:
        return True
    needs = f"`{global_option}` needs cuDNN {required_cudnn_version} or later"
    warnings.warn(f"{needs}, but torch has {found or 'none'}.", stacklevel=2)
    return False
