"""Chooses between a kernel and its torch twin, and says so when a GPU has to take the twin."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch

BACKENDS = ("auto", "triton", "torch")
OLDEST_GPU = (8, 0)  # what Triton supports
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

# Triton's interpreter runs kernels on CPU tensors, which is how they are tested without a GPU.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


class KernelError(RuntimeError):
    """A kernel cannot be compiled or loaded. Nothing has been launched."""


class FallbackWarning(RuntimeWarning):
    """CUDA tensors are going through torch operations because kernels cannot run."""


@dataclass(frozen=True)
class Route:
    """How a GPU is served: by our launcher, by Triton's, or by the twins; and if not ours, why."""

    path: Literal["direct", "triton", "torch"]
    reason: str | None = None


def _checked(backend: str) -> str:
    if backend not in BACKENDS:
        raise ValueError(f"APEXJIT_BACKEND is {backend!r}; use one of {', '.join(BACKENDS)}.")
    return backend


_backend = _checked(os.environ.get("APEXJIT_BACKEND") or "auto")
_routes: dict[int, Route] = {}
_warned: set[str | None] = set()


@contextmanager
def forced_backend(backend: str) -> Iterator[None]:
    """Act as if APEXJIT_BACKEND had this value, in every thread, for the length of a block."""
    global _backend
    previous, _backend = _backend, _checked(backend)
    try:
        yield
    finally:
        _backend = previous


def kernels_forced() -> bool:
    """Whether kernels must run even at sizes where a native torch operator is faster."""
    return _backend == "triton"


def _exporting_flag() -> bool:
    return torch.compiler._is_exporting_flag  # type: ignore[attr-defined]


# Where torch has that flag, its public function can be true under `torch.compile` too. Before
# torch 2.7 there is neither.
is_exporting: Callable[[], bool] = (
    _exporting_flag
    if hasattr(torch.compiler, "_is_exporting_flag")
    else getattr(torch.compiler, "is_exporting", lambda: False)
)


def has_own_memory(tensor: torch.Tensor) -> bool:
    """False for wrappers such as DTensor and FakeTensor, whose address means nothing."""
    kind = type(tensor)
    return kind in PLAIN_TENSORS or kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def use_kernels(tensor: torch.Tensor) -> bool:
    """Whether work on this tensor goes to a kernel rather than to the twin."""
    if _backend == "torch" or tensor.dtype is torch.float64 or not has_own_memory(tensor):
        return False
    if is_exporting():
        return False
    if not tensor.is_cuda:
        return INTERPRETING and _backend == "triton" and tensor.is_cpu
    chosen = route(tensor.get_device())
    if chosen.path == "torch":
        _report(chosen.reason)
        return False
    return True


def route(device: int) -> Route:
    if device not in _routes:
        _routes[device] = _find_route(device)
    return _routes[device]


def _find_route(device: int) -> Route:
    if not torch.version.cuda or not torch.cuda.is_available():
        return Route("torch", "this torch has no NVIDIA GPU to use")
    if (capability := torch.cuda.get_device_capability(device)) < OLDEST_GPU:
        found, needed = ("{}.{}".format(*version) for version in (capability, OLDEST_GPU))
        return Route("torch", f"the GPU has compute capability {found}; Triton needs {needed}")
    try:
        from apexjit.runtime.probe import try_launchers
    except Exception as error:  # a broken Triton raises more than ImportError
        return Route("torch", f"Triton cannot be imported ({error})")
    return try_launchers(device)


def _report(reason: str | None) -> None:
    if _backend == "triton":
        raise KernelError(f"APEXJIT_BACKEND=triton, but kernels cannot run: {reason}")
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(
            f"apexjit is using slower torch operations on the GPU: {reason}. "
            "Run `apexjit doctor` for details, or set APEXJIT_BACKEND=torch to accept this.",
            FallbackWarning,
            stacklevel=2,
        )


class _Fallback:
    """`with fallback:` lets control go on to the twin, with a warning, if a kernel is refused."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, KernelError):
            return False
        _report(str(error))
        return True


fallback = _Fallback()


def diagnose(device: int = 0) -> dict[str, str | None]:
    """Launch one kernel on a GPU and report the route that operators take there."""
    from importlib import metadata

    disabled = Route("torch", "APEXJIT_BACKEND is set to torch")
    chosen = disabled if _backend == "torch" else route(device)
    triton = next((found.version for found in metadata.distributions(name="triton")), None)
    return {"path": chosen.path, "reason": chosen.reason, "triton": triton}
