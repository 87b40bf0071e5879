"""What torch's autocast asks of an operator that runs in low precision."""

from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype of the autocast region that covers this tensor's device, if there is one."""
    kind = "cuda" if tensor.is_cuda else tensor.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def autocast(value: T) -> T:
    """Cast a tensor as autocast would. Anything else, float64 included, is returned as it is."""
    if isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64:
        dtype = autocast_dtype(value)
        if dtype is not None:
            return value.to(dtype)  # type: ignore[return-value]
    return value
