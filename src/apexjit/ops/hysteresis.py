"""Megatron's rule for a loss scale, which forgives a few overflows before it backs off."""

import torch
from torch import Tensor


def update_scale(
    scale: Tensor,
    clean_steps: Tensor,
    patience: Tensor,
    found_inf: Tensor,
    *,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
    hysteresis: int,
) -> None:
    """Advance the three one-element tensors in place, without waiting for the device."""
    for tensor in (scale, clean_steps, patience, found_inf):
        if tensor.numel() != 1:
            raise RuntimeError(f"Expected one-element tensors, not one of {list(tensor.shape)}.")
    overflowed = found_inf.reshape(()) != 0
    value, streak, left = (tensor.data.view(()) for tensor in (scale, clean_steps, patience))
    new_left = torch.where(overflowed, left - 1, hysteresis)
    due = ~overflowed & (streak + 1 == growth_interval)
    grown = value * growth_factor
    shrunk = torch.where(overflowed & (new_left <= 0), value * backoff_factor, value)
    value.copy_(torch.where(due & grown.isfinite(), grown, shrunk))
    streak.copy_(torch.where(overflowed | due, 0, streak + 1))
    left.copy_(new_left)
