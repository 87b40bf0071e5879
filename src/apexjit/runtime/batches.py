"""Feeds lists of tensors to a twin: a bounded batch at a time, in float32 or wider."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apexjit.runtime.plan import Group, Lists

Views = list[Any]  # each a list of tensors, or None

# A twin's temporaries are as large as its batch. A CPU gains from batches that stay in its cache;
# an accelerator needs large ones to hide its launches.
_CPU_BATCH = 2**19
_ACCELERATOR_BATCH = 2**24


class Batch(NamedTuple):
    """Says where the entries that a twin receives came from. A long tensor comes in pieces."""

    positions: list[int]  # of each entry's tensor in the caller's lists
    starts: list[int]  # of each entry within its tensor, in memory order
    dtypes: tuple[torch.dtype | None, ...]  # of each list, before widening


def cut(group: Group, positions: Iterable[int], lists: Lists) -> Iterator[tuple[Batch, Views]]:
    """Yield views of the tensors at these positions. As with a kernel, autograd sees no write."""
    limit = _CPU_BATCH if group.device.type == "cpu" else _ACCELERATOR_BATCH

    def view(tensor: Tensor, position: int, start: int) -> Tensor:
        size = group.sizes[position]
        if size <= limit and position not in group.reshaped:
            return tensor.data
        return tensor.data.as_strided((size,), (1,))[start : start + limit]

    def batch_of(pieces: list[tuple[int, int]]) -> tuple[Batch, Views]:
        views = [
            None if tensors is None else [view(tensors[i], i, start) for i, start in pieces]
            for tensors in lists
        ]
        return Batch([i for i, _ in pieces], [start for _, start in pieces], group.dtypes), views

    pieces: list[tuple[int, int]] = []
    filled = 0
    for position in positions:
        for start in range(0, group.sizes[position], limit):
            pieces.append((position, start))
            filled += min(limit, group.sizes[position] - start)
            if filled >= limit:
                yield batch_of(pieces)
                pieces, filled = [], 0
    if pieces:
        yield batch_of(pieces)


def widen(views: Views, group: Group, raw: Collection[int]) -> Views:
    """The lists in the dtype of the arithmetic. Those that have it already are not copied."""
    return [
        tensors if dtype in (None, group.wide) or i in raw else [t.to(group.wide) for t in tensors]
        for i, (tensors, dtype) in enumerate(zip(views, group.dtypes, strict=True))
    ]
