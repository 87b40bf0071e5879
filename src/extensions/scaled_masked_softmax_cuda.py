"""Apex's compiled module for the masked softmax. Nothing here records an autograd graph."""

from torch import Tensor

from apexjit.ops import softmax
from scaled_softmax_cuda import backward

__all__ = ["backward", "forward", "get_batch_per_block"]


def forward(x: Tensor, mask: Tensor, scale: float, /) -> Tensor:
    return softmax.forward(x.detach(), mask, float(scale), False)


def get_batch_per_block(queries: int, keys: int, batches: int, heads: int, /) -> int:
    return softmax.apex_rows_per_block(keys)
