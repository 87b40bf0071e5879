"""What the walker works out once about lists of tensors: their faults, groups and chunks."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apexjit.runtime.backend import has_own_memory
from apexjit.runtime.operands import Operand
from apexjit.runtime.tables import Queue, upload

Lists = Sequence[Sequence[Tensor] | None]

CHUNK = 2048  # elements for one program
VECTOR = 8  # elements in a 16-byte load of the narrowest dtype
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_MAX_REMEMBERED = 8
_MAX_PLANS = 1024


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
        if (launches := self._launches.get((queue, misaligned))) is None:
            if len(self._launches) >= _MAX_REMEMBERED:
                self._launches = {}
            split = defaultdict(list)
            for position, size in self.sizes.items():
                split[size % VECTOR == 0 and position not in misaligned].append(position)
            launches = self._launches[queue, misaligned] = [
                Launch(positions, vectorized, *self._tables(positions, queue))
                for vectorized, positions in split.items()
            ]
        return launches

    def _tables(self, positions: list[int], queue: Queue) -> Iterator[Tensor]:
        position = torch.tensor(positions, device="cpu")
        size = torch.tensor([self.sizes[i] for i in positions], device="cpu")
        count = (size + CHUNK - 1) // CHUNK
        stop = count.cumsum(0)
        owner = torch.repeat_interleave(count)
        chunk = torch.arange(len(owner), device="cpu") - (stop - count)[owner]
        elements = (size[owner] - chunk * CHUNK).clamp(max=CHUNK)
        for columns in (position[owner], chunk, elements), (position, stop - count, stop):
            yield upload(torch.stack(columns, 1).int(), queue)


class Plan:
    """Holds no tensor of the caller's, and fits any lists of the same types, shapes and strides."""

    def __init__(self, lists: Lists, writes: Collection[int], raw: Collection[int]) -> None:
        indices = range(len(lists))
        present = {i: tensors for i, tensors in enumerate(lists) if tensors is not None}
        _check_lists(present, writes, raw)
        # Entries that must go through a dense copy: (list, position) -> the copy's strides.
        self.restrided: dict[tuple[int, int], Sequence[int]] = {}
        groups: dict[tuple[object, ...], Group] = {}
        seen: Counter[int] = Counter()
        for position, tensors in enumerate(zip(*present.values(), strict=True)):
            _check_row(position, tensors)
            if not (size := tensors[0].numel()):
                continue
            row = dict(zip(present, tensors, strict=True))
            # A tensor listed twice is updated twice, in turn: within one launch it would be a race.
            written = {id(row[i]) for i in writes if i in row}
            turn = max((seen[identity] for identity in written), default=0)
            seen.update(written)
            kind = tensors[0].device, tuple(row[i].dtype if i in row else None for i in indices)
            group = groups.get((turn, kind)) or groups.setdefault((turn, kind), Group(*kind))
            group.sizes[position] = size
            if any(not t.is_contiguous() or t.shape != tensors[0].shape for t in tensors):
                group.reshaped.add(position)
                self.restrided |= {(i, position): s for i, s in _dense_strides(row, writes)}
        self.groups = list(groups.values())
        self.sharded = not all(map(has_own_memory, chain(*present.values())))
        lead = next(iter(present.values()))
        self.length = len(lead)
        self.devices = list(dict.fromkeys(t.device for t in lead)) or [torch.device("cpu")]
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


def _check_lists(
    lists: dict[int, Sequence[Tensor]], writes: Collection[int], raw: Collection[int]
) -> None:
    if len({len(tensors) for tensors in lists.values()}) > 1:
        lengths = [len(tensors) for tensors in lists.values()]
        raise RuntimeError(f"The tensor lists must be equally long, but have lengths {lengths}.")
    for i, tensors in lists.items():
        for position, tensor in enumerate(tensors):
            if problem := _problem(tensor, written=i in writes, any_dtype=i in raw):
                raise RuntimeError(f"Entry {position} of tensor list {i} {problem}.")


def _problem(tensor: Tensor, written: bool, any_dtype: bool) -> str | None:
    if tensor.dtype not in FLOATS and not any_dtype:
        return f"has dtype {tensor.dtype}; use float16, bfloat16, float32 or float64"
    if written and tensor.numel() and (0 in strides_that_matter(tensor)):
        return "is expanded, so it cannot be updated in place; use `.clone()`"
    return None


def _check_row(position: int, tensors: Sequence[Tensor]) -> None:
    if len({(tensor.numel(), tensor.device) for tensor in tensors}) > 1:
        found = ", ".join(f"{list(tensor.shape)} on {tensor.device}" for tensor in tensors)
        raise RuntimeError(
            f"The tensors at position {position} must have as many elements as each other and "
            f"share a device, but are {found}."
        )


def strides_that_matter(tensor: Tensor) -> list[int]:
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def _dense_strides(
    row: dict[int, Tensor], writes: Collection[int]
) -> Iterator[tuple[int, Sequence[int]]]:
    """The entries to restride, so that all are dense and equal shapes have equal strides."""
    layouts: dict[torch.Size, Tensor] = {}
    for i in sorted(row, key=lambda i: i not in writes):  # copying an input is the cheaper way
        tensor = row[i]
        layout = layouts.setdefault(tensor.shape, torch.empty_like(tensor, device="meta"))
        if strides_that_matter(tensor) != strides_that_matter(layout):
            yield i, layout.stride()
