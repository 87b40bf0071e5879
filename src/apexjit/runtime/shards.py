"""Lets list operations take DTensors, as FSDP2 makes them, without importing DTensor.

An operation runs on each rank's own shards. Its reductions and flags are then completed over the
ranks that hold the other shards, so they mean what they would for whole tensors.
"""

import sys
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_MAX_REMEMBERED = 64

_local = attrgetter("_local_tensor")
_spec = attrgetter("_spec")

Kind = tuple[int, tuple[Any, ...]] | None  # a mesh's hash and the placements; None if not a DTensor


def is_sharded(tensor: object) -> bool:
    modules = map(sys.modules.get, ("torch.distributed.tensor", "torch.distributed._tensor"))
    return any(isinstance(tensor, getattr(module, "DTensor", ())) for module in modules)


def local_parts(tensors: Sequence[Any]) -> list[Tensor]:
    parts = _each(_local, tensors, otherwise=tensors)
    if set(map(type, parts)) != {Tensor}:  # the result of a collective may still be on its way
        parts = [part.wait() if hasattr(part, "wait") else part for part in parts]
    return parts


def _each(getter: Any, tensors: Sequence[Any], otherwise: Sequence[Any]) -> list[Any]:
    try:
        return list(map(getter, tensors))
    except AttributeError:
        pairs = zip(tensors, otherwise, strict=True)
        return [getter(tensor) if is_sharded(tensor) else other for tensor, other in pairs]


class Sharding:
    """How each entry of a list is spread over ranks."""

    def __init__(self, kinds: tuple[Kind, ...]) -> None:
        self.kinds = kinds
        self._positions: dict[Kind, list[int]] = {}
        for position, kind in enumerate(kinds):
            if kind and any(placement.is_partial() for placement in kind[1]):
                raise RuntimeError(
                    f"The DTensor at position {position} is an unfinished sum, {kind[1]}. Finish "
                    "it first, as in `p.grad = p.grad.redistribute(placements=p.placements)`."
                )
            if kind:
                self._positions.setdefault(kind, []).append(position)

    def complete(self, values: Tensor, tensors: Sequence[Any], combine: str) -> Tensor:
        """Sum or maximise, over all shards, rows that have a column for each tensor."""
        if combine == "amax":  # a collective's maximum may pass over NaN
            values = values.nan_to_num(torch.inf, torch.inf)
        for positions in self._positions.values():
            if len(positions) == len(self.kinds):
                return _across_shards(values, tensors[0], combine)
            index = torch.tensor(positions, device="cpu").to(values.device, non_blocking=True)
            values[:, index] = _across_shards(values[:, index], tensors[positions[0]], combine)
        return values

    def share_flag(self, flag: Tensor, tensors: Sequence[Any]) -> None:
        for positions in self._positions.values():
            flag.copy_(_across_shards(flag, tensors[positions[0]], "amax"))


def _across_shards(values: Tensor, like: Any, combine: str) -> Tensor:
    mesh = like.device_mesh
    # The same dtype on every rank, even one whose shards are all empty; and offloaded shards are
    # on the CPU while their mesh is not.
    wire = values.to(mesh.device_type if values.is_cpu else values.device, torch.float64)
    op = dist.ReduceOp.MAX if combine == "amax" else dist.ReduceOp.SUM
    for dimension, placement in enumerate(like.placements):
        if not placement.is_replicate() and mesh.size(dimension) > 1:
            dist.all_reduce(wire, op, mesh.get_group(dimension))
    return wire.to(values)


_interned = lru_cache(_MAX_REMEMBERED)(Sharding)
# Comparing placements is slow, but tensors keep their specs. Holding those keeps their ids taken.
_by_specs: dict[tuple[int, ...], tuple[Sharding, list[Any]]] = {}


def sharding_of(tensors: Sequence[Any]) -> Sharding:
    specs = _each(_spec, tensors, otherwise=[None] * len(tensors))
    if (known := _by_specs.get(key := tuple(map(id, specs)))) is None:
        if len(_by_specs) >= _MAX_REMEMBERED:
            _by_specs.clear()
        kinds = tuple(spec and (hash(spec.mesh), tuple(spec.placements)) for spec in specs)
        known = _by_specs[key] = _interned(kinds), specs
    return known[0]


def common_sharding(lists: Sequence[Any]) -> Sharding:
    """That of these operands, which must all be spread alike."""
    first, *others = (tensors.sharding or sharding_of(tensors) for tensors in lists if tensors)
    for other in others:
        if other is not first and other.kinds != first.kinds:
            position = [a == b for a, b in zip(first.kinds, other.kinds, strict=True)].index(False)
            found = [
                f"{tensor.placements} on {tensor.device_mesh}" if is_sharded(tensor) else "whole"
                for tensor in (tensors[position] for tensors in lists if tensors)
            ]
            raise RuntimeError(
                f"The tensors at position {position} must be sharded alike, but are {found}. "
                "Make the optimizer after sharding the model, and `redistribute` any that differ."
            )
    return first
