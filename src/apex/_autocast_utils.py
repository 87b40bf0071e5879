"""Private helpers of Apex that NeMo and Megatron import."""

from collections.abc import Sequence
from typing import Any

import torch

from apexjit.ops.autocast import autocast


def _get_autocast_dtypes() -> Sequence[torch.dtype]:
    if torch.cuda.is_available() and not torch.cuda.is_bf16_supported():
        return [torch.float16]
    return [torch.float16, torch.bfloat16]


def _get_current_dtype(dtype: torch.dtype | None = None) -> torch.dtype:
    """The dtype of CUDA's autocast if that is on, else float32. As in Apex, `dtype` is unused."""
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else torch.float32


def _cast_if_autocast_enabled(*args: Any) -> tuple[Any, ...]:
    return tuple(map(autocast, args))
