"""Tells O1 how to cast the arguments of functions that torch's autocast does not know."""

from collections.abc import Callable
from typing import Any

import torch

from apex.amp._amp_state import _amp_state
from apex.amp.handle import AmpHandle, NoOpHandle
from apexjit.precision import casts, registry

Function = Callable[..., Any]


def half_function(fn: Function) -> Function:
    """Under O1, give `fn` its floating tensors in the 16-bit dtype."""
    return casts.with_rule(fn, "half")


def float_function(fn: Function) -> Function:
    """Under O1, give `fn` its floating tensors in float32, and cast nothing inside it."""
    return casts.with_rule(fn, "float")


def promote_function(fn: Function) -> Function:
    """Under O1, give `fn` its floating tensors in float32 if their dtypes differ."""
    return casts.with_rule(fn, "promote")


def register_half_function(module: object, name: str) -> None:
    """Apply `half_function` to an attribute, as soon as O1 is in use."""
    registry.register(module, name, "half")


def register_float_function(module: object, name: str) -> None:
    """Apply `float_function` to an attribute, as soon as O1 is in use."""
    registry.register(module, name, "float")


def register_promote_function(module: object, name: str) -> None:
    """Apply `promote_function` to an attribute, as soon as O1 is in use."""
    registry.register(module, name, "promote")


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> AmpHandle | NoOpHandle:
    """Turn on O1's casts alone: on CUDA, or on the CPU where there is no GPU.

    `allow_banned` lets `binary_cross_entropy` take float16 input.
    """
    if not enabled:
        return NoOpHandle()
    return start_casts(torch.float16, [] if torch.cuda.is_available() else ["cpu"], allow_banned)


def start_casts(dtype: torch.dtype, device_types: list[str], allow_banned: bool) -> AmpHandle:
    casts.turn_on(dtype, device_types, allow_banned)
    registry.apply_all()
    _amp_state.handle = AmpHandle()
    return _amp_state.handle
