"""Runs an elementwise formula over lists of tensors, in one launch for each mix of dtypes."""

from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from apexjit.runtime import batches
from apexjit.runtime.backend import KernelError, fallback, has_own_memory, use_kernels
from apexjit.runtime.lazy import LazyModule
from apexjit.runtime.operands import Operand, operands
from apexjit.runtime.plan import Group, Launch, Lists, Plan, plan_for
from apexjit.runtime.shards import common_sharding
from apexjit.runtime.tables import current_queue

Constants = dict[str, object]

_chunks = LazyModule("apexjit.runtime.chunks")
_NUMBERS = (float, int, type(None))


class PerTensor(NamedTuple):
    """An argument with a value for each position. A twin gets those of its batch's entries."""

    values: Tensor


class Flag(NamedTuple):
    """A one-element tensor, or None, that the operation may set to 1."""

    tensor: Any


@dataclass(eq=False)
class ListOp:
    """A kernel and its twin, applied to the tensors at each position of several lists.

    Call it as `op(lists, *scalars, skip=None, **CONSTANTS)`. A list may be None. Tensors may have
    any float dtype, strides and device; those of equal shape pair up by index, others by place in
    memory. A scalar is a float, an int, None, a one-element tensor, a `PerTensor` or a `Flag`.
    If `skip`, a one-element tensor, is not zero, nothing is written and reductions are zero.
    Everything is checked before anything is written, and kernels never wait for the host. A list
    that serves several calls in a row is checked only once if it is made an `Operand`. With
    DTensors, reductions and flags cover all shards, so every rank must make the call.

    The kernel takes `(chunks, skip, *tables, *scalars, [partials], VECTORIZED, **CONSTANTS)` and
    uses `apexjit.runtime.chunks`. The twin takes `(batch, *lists, *scalars, **CONSTANTS)`, with the
    lists in float32 or float64 and tensor scalars 0-dimensional, and updates them in place.

    With `reductions`, the call returns that many rows with a column for each position, in float32
    (float64 if any tensor is): the sum or maximum of the shares, none negative, that the kernel
    reports for each chunk, or that the twin returns as a vector over its entries for each row.
    """

    kernel: Callable[[], Callable[..., None]]  # fetched on use, as it imports Triton
    twin: Callable[..., Any]
    writes: Collection[int] = ()
    raw: Collection[int] = ()  # lists of any dtype, which the twin gets as they are
    reductions: int = 0
    combine: Literal["sum", "amax"] = "sum"
    # The twin makes no temporaries and rounds each result once. So it gains nothing from batches,
    # and on a CPU it gets lists that share a 16-bit dtype as they are.
    one_pass: bool = False
    # The twin writes nothing, and on a CPU it takes short tensors as in `Batch.joined`.
    joins: bool = False

    def __call__(
        self, lists: Lists, *scalars: object, skip: Tensor | None = None, **constants: object
    ) -> Any:
        walk = torch.compiler.disable(self._walk) if torch.compiler.is_compiling() else self._walk
        return walk(lists, (skip, *scalars), constants)

    def _walk(self, lists: Lists, scalars: Sequence[object], constants: Constants) -> Tensor | None:
        lists = operands(lists)
        plan = plan_for(lists, self.writes, self.raw)
        if plan.sharded:
            return self._walk_shards(lists, scalars, constants)
        if plan.restrided:
            with _dense_copies(lists, plan, self.writes) as dense:
                return self._walk(dense, scalars, constants)
        # Each group writes its own columns, and filling them first would cost a launch.
        allocate = torch.empty if plan.covered else torch.zeros
        results = {
            device: allocate(self.reductions, plan.length, dtype=plan.wide, device=device)
            for device in (plan.devices if self.reductions else ())
        }
        # Moving every scalar first checks them all before anything is written.
        local: dict[torch.device, list[Any]] = {
            device: [s if type(s) in _NUMBERS else _move(s, device, plan.length) for s in scalars]
            for device in plan.devices
        }
        for group in plan.groups:
            self._run(group, lists, local[group.device], constants, results.get(group.device))
        for copies in local.values() if Flag in map(type, scalars) else ():
            for scalar, copy in zip(scalars, copies, strict=True):
                if isinstance(scalar, Flag) and scalar.tensor is not copy.tensor:
                    scalar.tensor.masked_fill_(copy.tensor.to(scalar.tensor.device) != 0, 1)
        return reduce(lambda a, b: a + b.to(a.device), results.values()) if results else None

    def _walk_shards(
        self, lists: Sequence[Any], scalars: Sequence[object], constants: Constants
    ) -> Tensor | None:
        sharding, lead = common_sharding(lists), next(filter(None, lists))
        results = self._walk([tensors and tensors.local for tensors in lists], scalars, constants)
        for scalar in scalars:
            if isinstance(scalar, Flag) and scalar.tensor is not None:
                sharding.share_flag(scalar.tensor, lead)
        return None if results is None else sharding.complete(results, lead, self.combine)

    def _run(
        self,
        group: Group,
        lists: Sequence[Operand | None],
        scalars: Sequence[Any],
        constants: Constants,
        results: Tensor | None,
    ) -> None:
        if group.wide is torch.float64 or not use_kernels(group.sample(lists)):
            self._run_twin(group, group.sizes, lists, scalars, constants, results)
            return
        queue = current_queue(group.device)
        arguments: list[Tensor | None] = []
        misaligned: frozenset[int] = frozenset()
        for tensors, dtype in zip(lists, group.dtypes, strict=True):
            if tensors is None or dtype is None:
                arguments.append(None)
            else:
                table = tensors.table(dtype, queue)
                arguments.append(table.pointers)
                misaligned |= table.misaligned
        skip, *others = [s[0] if type(s) in (PerTensor, Flag) else s for s in scalars]
        for launch in group.launches(queue, misaligned):
            with fallback:
                self._run_kernel(launch, (skip, *arguments, *others), constants, results)
                continue
            self._run_twin(group, launch.positions, lists, scalars, constants, results)

    def _run_kernel(
        self,
        launch: Launch,
        arguments: Sequence[object],
        constants: Constants,
        results: Tensor | None,
    ) -> None:
        programs = launch.chunks.shape[0]
        run = partial(self.kernel(), (programs,), launch.chunks, *arguments, **constants)
        if results is None:
            run(VECTORIZED=launch.vectorized)
            return
        partials = results.new_empty(self.reductions, programs, dtype=torch.float32)
        run(partials, VECTORIZED=launch.vectorized)
        grid, sizes = (len(launch.positions), self.reductions), (programs, results.shape[1])
        try:
            _chunks.combine(
                grid, launch.spans, partials, results, *sizes, MAX=self.combine == "amax"
            )
        except KernelError as error:  # the twin must not repeat what the kernel has just written
            raise RuntimeError(str(error)) from error

    def _run_twin(
        self,
        group: Group,
        positions: Iterable[int],
        lists: Lists,
        scalars: Sequence[Any],
        constants: Constants,
        results: Tensor | None,
    ) -> None:
        skip, *others = [s if type(s) in _NUMBERS else _for_twin(s, group.wide) for s in scalars]
        if skip is not None and skip != 0:
            if results is not None:
                results[:, list(positions)] = 0
            return
        as_they_are = self.one_pass and batches.need_no_widening(group)
        cut, shares = batches.cut(group, positions, as_they_are, self.joins), []
        with batches.unseen_by_autograd():
            for batch in cut:
                views = batches.entries(batch, lists)
                wide = views if as_they_are else batches.widen(views, group, self.raw)
                own = [s.values[batch.positions] if type(s) is PerTensor else s for s in others]
                shares.append(self.twin(batch, *wide, *own, **constants))
                for i in self.writes:
                    if wide[i] is not views[i]:
                        torch._foreach_copy_(views[i], wide[i])
        if results is not None:
            owners = array("q", chain.from_iterable(batch.positions for batch in cut))
            index = torch.frombuffer(owners, dtype=torch.int64).to(group.device)
            for row, parts in zip(results, zip(*shares, strict=True), strict=True):
                shares_of_row = torch.cat(parts).to(row.dtype)
                row.scatter_reduce_(0, index, shares_of_row, self.combine, include_self=False)


def _move(scalar: object, device: torch.device, length: int) -> Any:
    """A scalar argument as tensors on this device can use it."""
    if isinstance(scalar, PerTensor):
        if scalar.values.shape != (length,):
            shape = list(scalar.values.shape)
            raise RuntimeError(f"Expected one value for each of {length} tensors, but got {shape}.")
        return PerTensor(scalar.values.detach().to(device).contiguous())
    if isinstance(scalar, Flag):
        here = scalar.tensor is None or _one_element(scalar.tensor).device == device
        return scalar if here else Flag(torch.zeros_like(scalar.tensor, device=device))
    if not isinstance(scalar, Tensor) or _one_element(scalar).device == device:
        return scalar
    return scalar.to(device, non_blocking=device.type != "cpu" and not scalar.is_pinned())


def _one_element(tensor: Tensor) -> Tensor:
    if not has_own_memory(tensor):
        raise RuntimeError(f"Expected a number or a plain tensor, not a {type(tensor).__name__}.")
    if tensor.numel() != 1:
        raise RuntimeError(f"Expected a number or a one-element tensor, not {list(tensor.shape)}.")
    return tensor


def _for_twin(scalar: Any, wide: torch.dtype) -> Any:
    if isinstance(scalar, Flag):
        return scalar.tensor
    if not isinstance(scalar, Tensor):
        return scalar
    return scalar.detach().reshape(()).to(wide if scalar.is_floating_point() else scalar.dtype)


@contextmanager
def _dense_copies(lists: Lists, plan: Plan, writes: Collection[int]) -> Iterator[Lists]:
    """Swap in a dense copy for each tensor with gaps, a negation bit or a layout of its own."""
    originals: Any = lists
    dense: Any = [None if tensors is None else list(tensors) for tensors in lists]
    for (i, position), strides in plan.restrided.items():
        tensor = originals[i][position].data
        dense[i][position] = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    yield dense
    for i, position in plan.restrided:
        if i in writes:
            originals[i][position].data.copy_(dense[i][position])
