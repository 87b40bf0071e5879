"""Looks at every tensor of a list once, in native loops, however many operations then use it."""

from collections.abc import Iterable, Sequence
from itertools import chain, compress, count
from operator import add, attrgetter, gt
from typing import Any

import torch
from torch import Tensor

from apexjit.runtime.backend import has_own_memory
from apexjit.runtime.shards import is_sharded, local_parts, sharding_of
from apexjit.runtime.tables import AddressTable, Queue, address_cache, address_table

# Compares the type, device, dtype, shape, strides and dispatch keys of many tensors. Fails on a
# repeated tensor.
TensorGuards = torch._C._dynamo.guards.TensorGuards

_MAX_SUMMARIES = 4096
_MAX_LAYOUTS_OF_A_SUMMARY = 16
# Where a storage has been freed, a tensor's address is just its offset, and so lies below this.
_LARGEST_OFFSET = 2**40

_nbytes = attrgetter("nbytes")


class Layout:
    """Stands for all lists of the same types, devices, dtypes, shapes and strides. Holds none."""

    def __init__(self, tensors: Sequence[Tensor], name: str) -> None:
        for position, tensor in enumerate(tensors):
            if problem := _problem(tensor):
                raise RuntimeError(f"Entry {position} of {name} {problem}.")
        self.sharded = not all(map(has_own_memory, tensors))
        self.fits = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        self.dtypes = frozenset(map(attrgetter("dtype"), tensors))
        devices = set(map(attrgetter("device"), tensors))
        self.addressable = not self.sharded and all(d.type in ("cpu", "cuda") for d in devices)
        plain = () if self.sharded else tensors
        # Positions whose values are not what their memory holds.
        self.negated = list(compress(count(), map(Tensor.is_neg, plain)))
        self.bare_zeros = list(compress(count(), map(Tensor._is_zerotensor, plain)))


class Placement:
    """Stands for all lists of one layout at the same addresses. Holds no tensor of theirs."""

    def __init__(self, addresses: tuple[int, ...]) -> None:
        self.addresses = addresses
        self._tables: dict[tuple[torch.dtype, Queue], AddressTable] = {}

    def table(self, dtype: torch.dtype, queue: Queue) -> AddressTable:
        if (table := self._tables.get((dtype, queue))) is None:
            table = self._tables[dtype, queue] = address_table(self.addresses, dtype, queue)
        return table


class Operand(list[Tensor]):
    """A list whose tensors are taken not to change shape or move, so keep it for one step only."""

    __slots__ = ("_local", "layout", "placement", "sharding")

    def __init__(self, tensors: Iterable[Tensor], name: str) -> None:
        super().__init__(tensors)
        self.layout = _find_layout(self, name)
        if self.layout.bare_zeros:  # as the backward pass of `sgn` leaves in `.grad`
            for tensor in map(self.__getitem__, self.layout.bare_zeros):
                tensor.data = tensor.new_empty_strided(tensor.shape, tensor.stride()).zero_()
            self.layout = _find_layout(self, name)
        self.placement = _find_placement(self, name) if self.layout.addressable else None
        self.sharding = sharding_of(self) if self.layout.sharded else None
        self._local = self.sharding and Operand(local_parts(self), name)

    @property
    def local(self) -> "Operand":
        """This rank's shard in place of each DTensor."""
        return self._local or self

    def table(self, dtype: torch.dtype, queue: Queue) -> AddressTable:
        return (self.placement or _find_placement(self, "a list")).table(dtype, queue)


def operands(lists: Sequence[Sequence[Tensor] | None]) -> list[Any]:
    """Each list as an `Operand`, or None. One that is given twice is looked at once."""
    seen: dict[int, Operand] = {}
    found: list[Any] = list(lists)
    for i, tensors in enumerate(lists):
        if tensors is not None and type(tensors) is not Operand:
            found[i] = seen.get(id(tensors)) or Operand(tensors, f"tensor list {i}")
            seen[id(tensors)] = found[i]
    return found


def share_memory(lists: Sequence[Operand]) -> bool:
    """Whether any two tensors of these lists overlap. DTensors are taken not to."""
    key = tuple([tensors.placement for tensors in lists])
    if (shared := address_cache.get(key)) is None:
        placed = list(chain.from_iterable(compress(lists, key)))
        shared = address_cache.add(key, overlap(placed), len(key))
    return shared


def overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether any two share memory, if each is dense."""
    starts = list(map(Tensor.data_ptr, tensors))
    return any(map(gt, sorted(map(add, starts, map(_nbytes, tensors))), sorted(starts)[1:]))


def _find_placement(tensors: Operand, name: str) -> Placement:
    addresses = tuple(map(Tensor.data_ptr, tensors))
    if (placement := address_cache.get(key := (tensors.layout, addresses))) is None:
        if min(addresses, default=0) < _LARGEST_OFFSET:
            _refuse_freed(tensors, addresses, name)
        placement = address_cache.add(key, Placement(addresses), len(addresses))
    return placement


def _refuse_freed(tensors: Sequence[Tensor], addresses: Sequence[int], name: str) -> None:
    for position in compress(count(), map(_LARGEST_OFFSET.__gt__, addresses)):
        tensor = tensors[position]
        if tensor.numel() and addresses[position] == tensor.storage_offset() * tensor.itemsize:
            raise RuntimeError(
                f"Entry {position} of {name}, of shape {list(tensor.shape)}, has no memory, as "
                "after `untyped_storage().resize_(0)`. Restore its storage, or leave it out."
            )


_layouts: dict[object, list[Layout]] = {}


def _find_layout(tensors: Sequence[Tensor], name: str) -> Layout:
    try:
        first = tensors[0]
        summary: object = len(tensors), type(first), first.dtype, first.shape, tensors[-1].shape
    except (IndexError, AttributeError):
        summary = len(tensors)
    candidates = _layouts.get(summary, ())
    for layout in candidates:
        if layout.fits(*tensors):
            return layout
    layout = Layout(tensors, name)
    if len(_layouts) >= _MAX_SUMMARIES:
        _layouts.clear()
    _layouts[summary] = [layout, *candidates][:_MAX_LAYOUTS_OF_A_SUMMARY]
    return layout


def _problem(tensor: object) -> str | None:
    if not isinstance(tensor, Tensor) or not (has_own_memory(tensor) or is_sharded(tensor)):
        return f"is a {type(tensor).__name__}; pass a plain tensor or a DTensor"
    if tensor.layout is not torch.strided:
        return f"is sparse ({tensor.layout}); convert it with `.to_dense()`"
    return None
