"""Looks at every tensor of a list once, in native loops, however many operations then use it."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from apexjit.runtime.backend import has_own_memory
from apexjit.runtime.shards import is_sharded, local_parts, sharding_of
from apexjit.runtime.tables import AddressTable, Queue, address_table

# Compares the type, device, dtype, shape and strides of many tensors. Fails on a repeated tensor.
TensorGuards = torch._C._dynamo.guards.TensorGuards

_MAX_SUMMARIES = 4096
_MAX_LAYOUTS_OF_A_SUMMARY = 16


class Layout:
    """Stands for all lists of the same types, devices, dtypes, shapes and strides. Holds none."""

    def __init__(self, tensors: Sequence[Tensor], name: str) -> None:
        for position, tensor in enumerate(tensors):
            if problem := _problem(tensor):
                raise RuntimeError(f"Entry {position} of {name} {problem}.")
        self.sharded = not all(map(has_own_memory, tensors))
        self.fits = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


class Operand(list[Tensor]):
    """A list whose tensors are taken not to change shape or move, so keep it for one step only."""

    __slots__ = ("_local", "_tables", "layout", "sharding")

    def __init__(self, tensors: Iterable[Tensor], name: str) -> None:
        super().__init__(tensors)
        self.layout = _find_layout(self, name)
        self._tables: dict[tuple[torch.dtype, Queue], AddressTable] = {}
        self.sharding = sharding_of(self) if self.layout.sharded else None
        self._local = self.sharding and Operand(local_parts(self), name)

    @property
    def local(self) -> "Operand":
        """This rank's shard in place of each DTensor."""
        return self._local or self

    def table(self, dtype: torch.dtype, queue: Queue) -> AddressTable:
        if (table := self._tables.get((dtype, queue))) is None:
            addresses = tuple(map(Tensor.data_ptr, self))
            table = self._tables[dtype, queue] = address_table(addresses, dtype, queue)
        return table


def operands(lists: Sequence[Sequence[Tensor] | None]) -> list[Any]:
    """Each list as an `Operand`, or None. One that is given twice is looked at once."""
    seen: dict[int, Operand] = {}
    found: list[Any] = list(lists)
    for i, tensors in enumerate(lists):
        if tensors is not None and type(tensors) is not Operand:
            found[i] = seen.get(id(tensors)) or Operand(tensors, f"tensor list {i}")
            seen[id(tensors)] = found[i]
    return found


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
