"""O1: torch's autocast, left on for the thread that asked for it, with its weight cache off."""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from apexjit.ops.autocast import autocast_dtype
from apexjit.precision import containers

Rule = Literal["half", "float", "promote"]

# These refuse operands of two dtypes. CUDA's autocast casts for them, but the CPU's does not.
_UNMIXED_ON_CPU = (
    *("addmv", "bilinear", "cross", "dot", "index_put", "linalg_multi_dot", "mv"),
    *("scatter_add", "tensordot", "vdot"),
)


class _Policy:
    dtype: torch.dtype | None = None  # None unless casts are left on
    other_device: str | None = None  # the device type, besides CUDA, where a model lives
    allow_banned = False
    overrides: torch.library.Library | None = None  # present from the first `turn_on`


_policy = _Policy()
# `decided` says that autocast is as this thread wants it, so that a model must not turn it on.
_thread = threading.local()


def are_on() -> bool:
    return _policy.dtype is not None


def turn_on(dtype: torch.dtype, device_types: Collection[str], allow_banned: bool = False) -> None:
    """Cast on CUDA and, for models that live elsewhere, there too."""
    other = next((kind for kind in sorted(device_types) if kind not in ("cuda", "meta")), None)
    _policy.dtype = dtype
    _policy.allow_banned |= allow_banned
    _policy.other_device = other or _policy.other_device
    if _policy.overrides is None:
        _policy.overrides = _override_autocast()
    for kind in _device_types():
        torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_enabled(kind, True)
    torch.set_autocast_cache_enabled(False)
    _thread.decided = True


def turn_off() -> None:
    """Stop casting outside the models that were set up for it."""
    _leave_thread()
    _policy.dtype = _policy.other_device = None


def uninstall() -> None:
    """Leave torch as it was before `turn_on`."""
    turn_off()
    _policy.overrides, _policy.allow_banned = None, False


@contextmanager
def disabled(*, in_models: bool = True) -> Iterator[None]:
    """No casts within the block, or with `in_models=False` none but in a model's forward."""
    decided, _thread.decided = getattr(_thread, "decided", False), in_models
    try:
        if _policy.overrides is None:
            yield
        else:
            other = _policy.other_device or "cpu"
            with torch.autocast("cuda", enabled=False), torch.autocast(other, enabled=False):
                yield
    finally:
        _thread.decided = decided


def paused() -> Any:
    """For backward passes and optimizer steps."""
    return disabled(in_models=False)


@contextmanager
def resumed() -> Iterator[None]:
    """Undo `paused` within the block."""
    if _policy.dtype is None:
        yield
    else:
        with entered(_policy.dtype, _policy.other_device):
            yield


def wanted_by_models() -> bool:
    # Activation checkpointing has already restored the casts of the forward that it repeats.
    return not getattr(_thread, "decided", False) and (
        torch.compiler.is_compiling() or torch._C._current_graph_task_id() == -1
    )


@contextmanager
def entered(dtype: torch.dtype, other_device: str | None) -> Iterator[None]:
    """Casts within the block, for a thread that does not have them on."""
    has_cuda = torch.cuda.is_available()
    with (
        torch.autocast("cuda", dtype, enabled=has_cuda, cache_enabled=False),
        torch.autocast(other_device or "cuda", dtype, enabled=has_cuda or bool(other_device)),
    ):
        yield


def with_rule(function: Callable[..., Any], rule: Rule) -> Callable[..., Any]:
    """Wrap a function so that, while casts are on, its tensor arguments follow a rule."""

    @functools.wraps(
        function, updated=() if isinstance(function, torch.nn.Module) else ("__dict__",)
    )
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _policy.overrides is None:
            return function(*args, **kwargs)
        subjects = [leaf for leaf in containers.leaves((args, kwargs)) if _is_subject(leaf)]
        if not subjects:
            return function(*args, **kwargs)
        dtype = torch.float32
        if rule == "half":
            dtype = torch.get_autocast_dtype(subjects[0].device.type)
        elif rule == "promote" and len({tensor.dtype for tensor in subjects}) == 1:
            dtype = subjects[0].dtype
        args, kwargs = containers.cast((args, kwargs), dtype, only=_is_subject)
        if rule != "float":
            return function(*args, **kwargs)
        with disabled():
            return function(*args, **kwargs)

    return wrapper


def _is_subject(leaf: object) -> bool:
    if not isinstance(leaf, Tensor) or not leaf.is_floating_point() or leaf.dtype is torch.float64:
        return False
    return autocast_dtype(leaf) is not None


def _device_types() -> list[str]:
    return ["cuda", _policy.other_device] if _policy.other_device else ["cuda"]


def _leave_thread() -> None:
    if _policy.dtype is not None:
        for kind in _device_types():
            torch.set_autocast_enabled(kind, False)
            torch.set_autocast_dtype(kind, torch.bfloat16 if kind == "cpu" else torch.float16)
        torch.set_autocast_cache_enabled(True)
    _thread.decided = False


def _override_autocast() -> torch.library.Library:
    """Replace the autocast rules that would break an O1 script. Dropping the result undoes it."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch remarks on every override
        for key in "AutocastCUDA", "AutocastCPU":
            library.impl("binary_cross_entropy", _binary_cross_entropy, key)
        library.impl("mkldnn_rnn_layer", _cpu_lstm_layer, "AutocastCPU")
        for name in _UNMIXED_ON_CPU:
            promoting = functools.partial(_promoted, getattr(torch.ops.aten, name).default)
            library.impl(name, promoting, "AutocastCPU")
    return library


def _binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    """CUDA's autocast refuses this loss in any dtype, though only float16 is unsafe."""
    if input.dtype is torch.float16 and not _policy.allow_banned:
        raise NotImplementedError(
            "binary_cross_entropy got float16 probabilities, whose gradient overflows once they "
            "round to 0 or 1. Use binary_cross_entropy_with_logits, or call "
            "amp.register_float_function(torch, 'sigmoid') before amp.initialize."
        )
    return _in_float32(torch.ops.aten.binary_cross_entropy, input, target, weight, reduction)


def _cpu_lstm_layer(*args: Any) -> Any:
    """The CPU's autocast gives oneDNN a 16-bit LSTM even on processors that cannot run it."""
    return _in_float32(torch.ops.aten.mkldnn_rnn_layer, *args)


def _promoted(operator: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = [leaf for leaf in containers.leaves(args) if isinstance(leaf, Tensor)]
    if len({tensor.dtype for tensor in tensors if tensor.is_floating_point()}) > 1:
        return _in_float32(functools.partial(operator, **kwargs), *args)
    with torch._C._DisableAutocast():
        return operator(*args, **kwargs)


def _in_float32(operator: Any, *args: Any) -> Any:
    args = containers.cast(args, torch.float32, only=lambda t: t.dtype is not torch.float64)
    with torch._C._DisableAutocast():
        return operator(*args)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_thread)  # a data loader's worker must not cast
