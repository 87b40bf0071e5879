"""Feeds lists of tensors to a twin: a bounded batch at a time, in float32 or wider."""

import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors as flatten_dense_tensors

from apexjit.runtime.plan import Group, Lists

Views = list[Any]  # each a list of tensors, or None

# A twin's temporaries are as large as its batch. A CPU gains from batches that stay in its caches;
# an accelerator needs large ones to hide its launches.
_BATCH_FOR_A_THREAD = 2**18
_ACCELERATOR_BATCH = 2**24
# Up to this length, a CPU spends more on calling an operator for a tensor than on its elements.
_SHORT = 512

# Within this, as with a kernel, autograd sees no write. It costs far less than `.data` on each.
unseen_by_autograd = torch._C._AutoDispatchBelowADInplaceOrView


class Batch(NamedTuple):
    """Says where the entries that a twin receives came from. A long tensor comes in pieces."""

    positions: list[int]  # of each entry's tensor in the caller's lists
    starts: list[int]  # of each entry within its tensor, in memory order
    dtypes: tuple[torch.dtype | None, ...]  # of each list, before widening
    flattened: list[tuple[int, int]]  # the index and length of each entry that is a flat view
    # If set, each list's entries come joined into one vector, and these are their lengths.
    joined: Tensor | None = None


def need_no_widening(group: Group) -> bool:
    """For a twin that rounds once. A CPU's operators can compute 16-bit results in float32."""
    dtypes = set(group.dtypes) - {None}
    return len(dtypes) == 1 and (group.device.type == "cpu" or group.wide in dtypes)


def cut(group: Group, positions: Iterable[int], as_they_are: bool, join: bool) -> list[Batch]:
    on_cpu = group.device.type == "cpu"
    limit = _BATCH_FOR_A_THREAD * torch.get_num_threads() if on_cpu else _ACCELERATOR_BATCH
    if as_they_are:
        limit = sys.maxsize
    key = limit, tuple(positions), join and on_cpu
    if (batches := group.batches.get(key)) is None:
        batches = group.batches[key] = list(_batches(group, *key))
    return batches


def _batches(group: Group, limit: int, positions: Sequence[int], join: bool) -> Iterator[Batch]:
    longest = min(_SHORT, limit) if join else 0
    yield from _fill(group, limit, [p for p in positions if group.sizes[p] > longest])
    for batch in _fill(group, limit, [p for p in positions if group.sizes[p] <= longest]):
        lengths = [group.sizes[position] for position in batch.positions]
        yield batch._replace(joined=torch.tensor(lengths, device=group.device))


def _fill(group: Group, limit: int, positions: Iterable[int]) -> Iterator[Batch]:
    batch, filled = Batch([], [], group.dtypes, []), 0
    for position in positions:
        size = group.sizes[position]
        for start in range(0, size, limit):
            length = min(limit, size - start)
            if length < size or position in group.reshaped:
                batch.flattened.append((len(batch.positions), length))
            batch.positions.append(position)
            batch.starts.append(start)
            if (filled := filled + length) >= limit:
                yield batch
                batch, filled = Batch([], [], group.dtypes, []), 0
    if filled:
        yield batch


def entries(batch: Batch, lists: Lists) -> Views:
    """A list that is given twice gives the same entries, so that a twin can tell."""
    distinct = {id(tensors): tensors for tensors in lists if tensors is not None}
    found = {key: _entries(batch, tensors) for key, tensors in distinct.items()}
    return [found.get(id(tensors)) for tensors in lists]


def _entries(batch: Batch, tensors: Any) -> list[Tensor]:
    chosen = list(map(tensors.__getitem__, batch.positions))
    if not chosen[0].is_cpu:  # where torch's foreach kernels count versions by themselves
        chosen = [tensor.data for tensor in chosen]
    for i, length in batch.flattened:
        offset = chosen[i].storage_offset() + batch.starts[i]
        chosen[i] = chosen[i].as_strided((length,), (1,), offset)
    return chosen if batch.joined is None else [flatten_dense_tensors(chosen)]


def widen(views: Views, group: Group, raw: Collection[int]) -> Views:
    """The lists in the dtype of the arithmetic. Those that have it already are not copied."""
    convert = Tensor.double if group.wide is torch.float64 else Tensor.float
    return [
        tensors if dtype in (None, group.wide) or i in raw else list(map(convert, tensors))
        for i, (tensors, dtype) in enumerate(zip(views, group.dtypes, strict=True))
    ]
