"""Checks a group's hyperparameters, so that a bad one stops a step before any group moves."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from apexjit.optim.cohort import Group

_NUMBERS = frozenset(["lr", "eps", "weight_decay", "momentum", "dampening", "max_grad_norm"])


def refuse_amsgrad(amsgrad: bool, name: str) -> None:
    if amsgrad:
        raise RuntimeError(f"{name} has no AMSGrad variant; use torch.optim.AdamW(amsgrad=True).")


def clip_limit(max_grad_norm: float | None) -> float | None:
    if max_grad_norm is not None and not max_grad_norm >= 0:
        raise ValueError(f"max_grad_norm is {max_grad_norm!r}; use a positive number, or None.")
    return max_grad_norm


def options_of(group: Group, defaults: Group) -> Hashable:
    """Equal for groups that step alike."""
    values = map(group.get, defaults)
    options = group.get("step"), *[tuple(v) if type(v) is list else v for v in values]
    try:
        hash(options)
    except TypeError:
        return object()
    return options


def check_group(group: Group, defaults: Group) -> None:
    """Only the optimizer's own options are looked at: users keep keys of theirs in groups too."""
    for name in defaults.keys() & _NUMBERS:
        if not _is_number(value := group[name]) and (name != "max_grad_norm" or value is not None):
            raise ValueError(f"{name} is {value!r}; use a number or a one-element tensor.")
    if "eps" in defaults and group["eps"] < 0:
        raise ValueError(f"eps is {group['eps']!r}; use zero or more.")
    if "betas" in defaults and not _are_betas(group["betas"], group["bias_correction"]):
        raise ValueError(f"betas is {group['betas']!r}; use two numbers from 0 to just under 1.")
    if "norm_type" in defaults and group["norm_type"] not in (0, 2):
        raise RuntimeError(f"norm_type is {group['norm_type']!r}; use 2, or 0 for the maximum.")


def refuse_foreign_options(group: Group, defaults: Group) -> None:
    """torch's checkpoints may ask for a different update, which would go unheeded."""
    for name in ("maximize", "amsgrad", "lr_decay"):
        if name not in defaults and group.get(name):
            raise ValueError(
                f"The checkpoint has {name}={group[name]!r}, which this optimizer lacks. Resume "
                f'with torch\'s optimizer, or delete "{name}" from its groups to go on without.'
            )


def _is_number(value: Any) -> bool:
    if type(value) is float:
        return value == value
    return value.numel() == 1 if isinstance(value, Tensor) else hasattr(value, "__float__")


def _are_betas(betas: Any, bias_correction: bool) -> bool:
    try:
        first, second = map(float, betas)
        return 0 <= first <= 1 and 0 <= second <= 1 and not (bias_correction and 1 in betas)
    except (TypeError, ValueError):
        return False
