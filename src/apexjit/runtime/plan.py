"""What the walker works out once about lists of tensors: their faults, groups and chunks."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from itertools import accumulate, chain, compress, count, repeat
from operator import attrgetter, ne, not_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apexjit.runtime.operands import Operand
from apexjit.runtime.tables import Queue, upload

Lists = Sequence[Sequence[Tensor] | None]

CHUNK = 2048  # elements for one program
VECTOR = 8  # elements in a 16-byte load of the narrowest dtype
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_WORTH_A_LAUNCH = 2**20  # elements; vectors save less on fewer than a launch costs the host
_MAX_REMEMBERED = 8
_MAX_PLANS = 1024

_device = attrgetter("device")


class Launch(NamedTuple):
    """The tensors that one kernel launch covers."""

    positions: list[int]
    vectorized: bool
    chunks: Tensor  # a row for each program: position, chunk within the tensor, elements
    spans: Tensor  # a row for each tensor: position, first program, last program + 1


@dataclass
class Group:
    """The positions whose tensors share a device and, list by list, a dtype."""

    device: torch.device
    dtypes: tuple[torch.dtype | None, ...]
    sizes: dict[int, int] = field(default_factory=dict)  # elements, by position
    reshaped: set[int] = field(default_factory=set)  # positions that pair up only when flattened
    batches: dict[object, list[Any]] = field(default_factory=dict)  # remembered for twins
    _launches: dict[object, list[Launch]] = field(default_factory=dict)

    @cached_property
    def wide(self) -> torch.dtype:
        """The dtype of the arithmetic."""
        return torch.float64 if torch.float64 in self.dtypes else torch.float32

    def sample(self, lists: Lists) -> Tensor:
        return next(filter(None, lists))[next(iter(self.sizes))]

    def launches(self, queue: Queue, misaligned: frozenset[int]) -> list[Launch]:
        """One launch for the tensors that can be read in vectors, and one for any others."""
        if launches := self._launches.get(key := (queue, misaligned)):
            return launches
        split = defaultdict(list)
        for position, size in self.sizes.items():
            split[size % VECTOR == 0 and position not in misaligned].append(position)
        if len(split) > 1 and sum(map(self.sizes.__getitem__, split[True])) < _WORTH_A_LAUNCH:
            split[False] += split.pop(True)
        launches = [self._launch(part, vectorized, queue) for vectorized, part in split.items()]
        if len(self._launches) >= _MAX_REMEMBERED:
            self._launches = {}
        # Where gradients come and go, most plans serve once. Those must not hold device memory.
        self._launches[key] = launches if key in self._launches else []
        return launches

    def _launch(self, positions: list[int], vectorized: bool, queue: Queue) -> Launch:
        sizes = [self.sizes[position] for position in positions]
        bounds = [0, *accumulate((size + CHUNK - 1) // CHUNK for size in sizes)]
        rests = [(size - 1) % CHUNK + 1 for size in sizes]
        columns = array("i", chain(positions, bounds[:-1], bounds[1:], rests))
        table = torch.frombuffer(columns, dtype=torch.int32).view(4, -1)
        chunks = upload(table, queue, partial(_rows_of_chunks, programs=bounds[-1]))
        return Launch(positions, vectorized, chunks, upload(table[:3].T.contiguous(), queue))


def _rows_of_chunks(table: Tensor, programs: int) -> Tensor:
    """From each tensor's position, first program, last program + 1, and its last chunk's size."""
    program = torch.arange(programs, dtype=torch.int32, device=table.device)
    owner = torch.searchsorted(table[2], program, right=True, out_int32=True)
    position, first, stop, rest = table.index_select(1, owner)
    return torch.stack([position, program - first, rest.masked_fill(program + 1 < stop, CHUNK)], 1)


class Plan:
    """Holds no tensor of the caller's, and fits any lists of the same types, shapes and strides.

    A model whose gradients come and go needs a new one at every step, so the lists are read in
    native loops, and Python looks only at the rows that stand out.
    """

    def __init__(
        self, lists: Sequence[Operand | None], writes: Collection[int], raw: Collection[int]
    ) -> None:
        present = {i: tensors for i, tensors in enumerate(lists) if tensors is not None}
        if len(set(lengths := list(map(len, present.values())))) > 1:
            raise RuntimeError(
                f"The tensor lists must be equally long, but have lengths {lengths}."
            )
        lead = next(iter(present.values()))
        dtypes = [
            repeat(None) if tensors is None else _dtypes(i, tensors, any_dtype=i in raw)
            for i, tensors in enumerate(lists)
        ]
        irregular = _irregular_positions(list(present.values()))
        irregular.update(*(tensors.layout.negated for tensors in present.values()))
        # Entries that must go through a dense copy: (list, position) -> the copy's strides.
        self.restrided: dict[tuple[int, int], Sequence[int]] = {}
        for position in sorted(irregular):
            row = {i: tensors[position] for i, tensors in present.items()}
            _check_row(position, row, writes)
            if lead[position].numel():
                self.restrided |= {(i, position): s for i, s in _dense_strides(row, writes)}
        turns = _turns([present[i] for i in writes if i in present])
        groups: dict[tuple[Any, ...], Group] = {}
        kinds = zip(turns, map(_device, lead), *dtypes, strict=False)
        for position, (size, kind) in enumerate(zip(map(Tensor.numel, lead), kinds, strict=True)):
            if size:
                group = groups.get(kind) or groups.setdefault(kind, Group(kind[1], kind[2:]))
                group.sizes[position] = size
        self.groups = list(groups.values())
        for group in self.groups:
            group.reshaped = irregular
        self.sharded = any(tensors.layout.sharded for tensors in present.values())
        self.length = len(lead)
        self.devices = list(dict.fromkeys(map(_device, lead))) or [torch.device("cpu")]
        # Whether the groups, on one device, hold every position. An empty tensor is in none.
        self.covered = len(self.devices) == 1 and sum(len(g.sizes) for g in self.groups) == len(
            lead
        )
        self.wide = reduce(torch.promote_types, (g.wide for g in self.groups), torch.float32)


_plans: dict[tuple[object, ...], Plan] = {}


def plan_for(
    lists: Sequence[Operand | None], writes: Collection[int], raw: Collection[int] = ()
) -> Plan:
    """Raises if the lists do not go together."""
    key = (*[None if tensors is None else tensors.layout for tensors in lists], *writes, None, *raw)
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        plan = _plans[key] = Plan(lists, writes, raw)
    return plan


def _dtypes(i: int, tensors: Operand, any_dtype: bool) -> list[torch.dtype]:
    dtypes = list(map(attrgetter("dtype"), tensors))
    if not any_dtype and (others := tensors.layout.dtypes.difference(FLOATS)):
        position = min(map(dtypes.index, others))
        raise RuntimeError(
            f"Entry {position} of tensor list {i} has dtype {dtypes[position]}; "
            "use float16, bfloat16, float32 or float64."
        )
    return dtypes


def _irregular_positions(lists: Sequence[Sequence[Tensor]]) -> set[int]:
    """Those where the tensors are not all contiguous, of one shape and on one device."""
    lead, *others = [list(map(attrgetter("shape", "device"), tensors)) for tensors in lists]
    flags = [map(ne, lead, other) for other in others]
    flags += [map(not_, map(Tensor.is_contiguous, tensors)) for tensors in lists]
    return set(chain.from_iterable(compress(count(), flag) for flag in flags))


def _turns(written: Sequence[Sequence[Tensor]]) -> Iterator[int]:
    """A tensor listed twice is updated twice, in turn: within one launch it would be a race."""
    if len(set(map(id, chain(*written)))) == sum(map(len, written)):
        yield from repeat(0)
    seen: Counter[int] = Counter()
    for row in zip(*written, strict=True):
        identities = set(map(id, row))
        yield max(map(seen.__getitem__, identities))
        seen.update(identities)


def _check_row(position: int, row: dict[int, Tensor], writes: Collection[int]) -> None:
    if len({(tensor.numel(), tensor.device) for tensor in row.values()}) > 1:
        found = ", ".join(f"{list(tensor.shape)} on {tensor.device}" for tensor in row.values())
        raise RuntimeError(
            f"The tensors at position {position} must have as many elements as each other and "
            f"share a device, but are {found}."
        )
    for i, tensor in row.items():
        if i in writes and tensor.numel() and 0 in strides_that_matter(tensor):
            raise RuntimeError(
                f"Entry {position} of tensor list {i} is expanded, so it cannot be updated in "
                "place; use `.clone()`."
            )


def strides_that_matter(tensor: Tensor) -> list[int]:
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def _dense_strides(
    row: dict[int, Tensor], writes: Collection[int]
) -> Iterator[tuple[int, Sequence[int]]]:
    """The entries to restride, so that all are dense, none is negated, and equal shapes agree."""
    layouts: dict[torch.Size, Tensor] = {}
    for i in sorted(row, key=lambda i: i not in writes):  # copying an input is the cheaper way
        tensor = row[i]
        layout = layouts.setdefault(tensor.shape, torch.empty_like(tensor, device="meta"))
        if tensor.is_neg() or strides_that_matter(tensor) != strides_that_matter(layout):
            yield i, layout.stride()
