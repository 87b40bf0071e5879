"""Runs a twin over a CPU tensor a block of rows at a time.

A temporary as large as the input costs a page fault for every 4 KiB, which takes longer than the
arithmetic does. One the size of a block is allocated from memory that is still in the cache.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.compiler import is_compiling

from apexjit.ops.gradients import needs_graph
from apexjit.ops.tracing import being_transformed
from apexjit.runtime.backend import has_own_memory

_BLOCK_FOR_A_THREAD = 2**18


def unwatched_on_cpu(x: Tensor, *others: Tensor | None) -> bool:
    """Whether only the results matter, since no graph, trace or transform records the steps."""
    return (
        not (is_compiling() or being_transformed() or needs_graph(x, *others))
        and x.is_cpu
        and all(map(_is_plain, (x, *others)))
    )


def _is_plain(tensor: Tensor | None) -> bool:
    """The gradients of `is_grads_batched` look like any tensor, but hide a dimension."""
    return tensor is None or (has_own_memory(tensor) and not is_legacy_batchedtensor(tensor))


def blocks(x: Tensor, *others: Tensor | None) -> Iterator[Sequence[Any]]:
    """Matching views of whole rows. In all dimensions but the last, `others` broadcast to `x`."""
    return _cut((x, *others), -x.ndim) if is_worth_cutting(x, *others) else iter([(x, *others)])


def blockwise(
    function: Callable[..., Tensor], x: Tensor, *others: Tensor | None, out: Tensor | None = None
) -> Tensor:
    """A function of rows, with its result copied to `out` or else converted to the dtype of `x`."""
    if not is_worth_cutting(x, *others):
        y = function(x, *others)
        return y.to(dtype=x.dtype) if out is None else out.copy_(y)
    if out is None:
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
    for *block, target in _cut((x, *others, out), -x.ndim):
        target.copy_(function(*block))
    return out


def is_worth_cutting(x: Tensor, *others: Tensor | None) -> bool:
    return unwatched_on_cpu(x, *others) and x.numel() > _block_size()


def _block_size() -> int:
    return _BLOCK_FOR_A_THREAD * torch.get_num_threads()


def _cut(tensors: Sequence[Any], dim: int) -> Iterator[Sequence[Any]]:
    """Cut along `dim`, which counts from the end, and then along later ones if need be."""
    x, limit = tensors[0], _block_size()
    if dim == -1 or x.numel() <= limit:
        yield tensors
        return
    step = max(1, x.shape[dim] * limit // x.numel())
    count = -(-x.shape[dim] // step)
    pieces = [
        [t] * count if t is None or t.ndim < -dim or t.shape[dim] == 1 else t.split(step, dim)
        for t in tensors
    ]
    for block in zip(*pieces, strict=True):
        yield from _cut(block, dim + 1)
