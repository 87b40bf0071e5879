"""Puts tables of integers on a device, and remembers those that hold tensors' addresses.

A table is never rewritten. It belongs to the stream it was uploaded on, so torch's allocator
reuses its memory only after the launches that read it. One that a CUDA graph reads is never freed.
"""

from array import array
from collections.abc import Callable, Sequence
from math import gcd
from typing import Any, NamedTuple, TypeVar

import torch

from apexjit.runtime import driver

VECTOR_BYTES = 16
_MAX_CACHED_ADDRESSES = 2**18
_ENTRY_OVERHEAD = 64  # an allocation takes at least 512 bytes, the room of 64 addresses

_Value = TypeVar("_Value")


class Queue(NamedTuple):
    """Where launches go: a table uploaded for one queue serves no other."""

    device: torch.device
    stream: int = 0
    capturing: bool = False


class AddressTable(NamedTuple):
    pointers: torch.Tensor  # 64-bit addresses, viewed as the dtype that they point to
    misaligned: frozenset[int]  # positions that cannot be read in vectors


_read_by_graphs: list[torch.Tensor] = []


def current_queue(device: torch.device) -> Queue:
    if device.type != "cuda":
        return Queue(device)
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    return Queue(device, stream, stream != 0 and driver.is_capturing(stream))


def keep_for_graphs(*tensors: torch.Tensor) -> None:
    _read_by_graphs.extend(tensors)


def upload(
    table: torch.Tensor,
    queue: Queue,
    expand: Callable[[torch.Tensor], torch.Tensor] = lambda table: table,
) -> torch.Tensor:
    """Copy a CPU tensor for the launches that follow on this queue, without waiting for it.

    `expand` then makes the final table from the copy, on the device.
    """
    if queue.capturing:
        # Memory from the graph's own pool would be overwritten by its temporaries at each replay.
        with driver.aside(queue.device.index):
            keep_for_graphs(uploaded := expand(table.to(queue.device, non_blocking=True)))
        return uploaded
    if queue.device.type == "cuda":
        table = table.pin_memory().to(queue.device, non_blocking=True)
    return expand(table)


class _AddressCache(dict[object, Any]):
    """Gradients tend to return to a few sets of addresses, so most steps upload nothing."""

    _size = 0

    def add(self, key: object, value: _Value, addresses: int) -> _Value:
        if self._size > _MAX_CACHED_ADDRESSES:
            self.clear()
            self._size = 0
        self._size += addresses + _ENTRY_OVERHEAD
        self[key] = value
        return value


address_cache = _AddressCache()


def address_table(addresses: Sequence[int], dtype: torch.dtype, queue: Queue) -> AddressTable:
    pointers = upload(torch.frombuffer(array("q", addresses), dtype=dtype), queue)
    if gcd(*addresses) % VECTOR_BYTES == 0:
        return AddressTable(pointers, frozenset())
    misaligned = (i for i, address in enumerate(addresses) if address % VECTOR_BYTES)
    return AddressTable(pointers, frozenset(misaligned))
