"""Keeps kernels out of the sight of torch's compilers and transforms, which cannot follow them."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from apexjit.runtime.backend import is_exporting

F = TypeVar("F", bound=Callable[..., Any])

_library = torch.library.Library("apexjit", "FRAGMENT")
_CAN_FIX_FLOATS = torch.__version__ >= "2.9"


def operator(schema: str, fake: Callable[..., Any]) -> Callable[[F], F]:
    """Register a function as `torch.ops.apexjit.<name>`, and call it that way while compiling.

    Eager calls skip the dispatcher, which costs more than a launch. `fake` takes the same
    arguments and returns empty tensors of the results' shapes, dtypes and strides.
    """

    def register(function: F) -> F:
        name = _library.define(schema)
        _library.impl(name, function, "CompositeExplicitAutograd")
        # `register_fake` would inspect the call stack, which costs tens of milliseconds at import.
        _library.impl(name, fake, "Meta")
        registered = getattr(torch.ops.apexjit, name).default

        @wraps(function)
        def call(*args: Any) -> Any:
            if under_compile():
                return registered(*map(_constant, args))
            return function(*args)

        return cast(F, call)

    return register


def _constant(value: Any) -> Any:
    """With `dynamic=True`, Dynamo fails on a symbolic float that two Functions share."""
    if not (_CAN_FIX_FLOATS and isinstance(value, float)):
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

    return guard_scalar(value)


def under_compile() -> bool:
    """False for `torch.export`, which drops a Function's backward pass, and so needs the twin."""
    return is_compiling() and not is_exporting()


def being_transformed() -> bool:
    """Whether a trace, an export, `torch.func` or forward AD is watching. Each needs the twin."""
    return (
        is_exporting()  # first, since a strict export cannot trace the others
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )
