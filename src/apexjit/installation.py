"""What `import apex` checks about the environment that it finds itself in."""

import warnings
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder

OLDEST_TORCH = "2.4"

# Each of NVIDIA's usual builds has at least one of these.
_COMPILED_MODULES = ("amp_C", "apex_C", "fused_layer_norm_cuda")


def check_installation(torch_version: str) -> None:
    """`torch_version` is `torch.__version__`, which compares as a version and not as text."""
    if torch_version < f"{OLDEST_TORCH}.0a0":
        raise ImportError(
            f"apexjit needs torch {OLDEST_TORCH} or later, but this is {torch_version}: "
            "upgrade torch, or run `apexjit doctor --build` to build NVIDIA's Apex for it."
        )
    for name in _COMPILED_MODULES:
        spec = PathFinder.find_spec(name)
        if spec and spec.origin and spec.origin.endswith(tuple(EXTENSION_SUFFIXES)):
            warnings.warn(
                f"NVIDIA's compiled {spec.origin} hides apexjit's {name}: "
                "run `pip uninstall apex`, then install apexjit again.",
                stacklevel=3,
            )
            return
