"""Apex's compiled module for flat buffers."""

from collections.abc import Sequence

from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """The tensors end to end, each in logical order. A single contiguous one is not copied."""
    return _flatten_dense_tensors(tensors)


def unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of `flat` with the shapes of `tensors`."""
    views = _unflatten_dense_tensors(flat, tensors)
    # torch gives every empty view the shape [0].
    return [v if v.numel() else v.view(t.shape) for v, t in zip(views, tensors, strict=True)]
