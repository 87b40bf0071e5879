"""Turns a backward pass's scaled gradients into true ones, added to those of earlier passes."""

import sys
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from apexjit.ops import lists
from apexjit.ops.sharing import present_gradients, separate
from apexjit.precision.masters import MasterWeights
from apexjit.precision.scaling import Scale
from apexjit.runtime.operands import Operand, share_memory
from apexjit.runtime.plan import FLOATS

# Above this many elements, an allocation costs little beside the work on the tensor, and the
# memory is better left to the activations between steps.
_LARGEST_KEPT_GRADIENT = 2**18

# CPU builds of torch 2.4 lack this, so there no gradient's memory is kept.
_holders_of_storage = getattr(torch._C, "_storage_Use_Count", None)


class Gradients:
    """The gradients of one optimizer's parameters."""

    def __init__(self, weights: MasterWeights) -> None:
        self._weights = weights
        self._earlier: dict[Tensor, Tensor] = {}
        self.buffers = _Buffers([])

    def set_aside(self, params: Sequence[Tensor]) -> None:
        """Make way for a backward pass. `params` are those that will be unscaled in place."""
        for param in params:
            if (grad := param.grad) is not None:
                # DistributedDataParallel refills a view of its bucket with the next gradient.
                self._earlier[param] = grad.clone() if grad._is_view() else grad
                param.grad = None
        for half in self._weights.halves:
            half.grad = None

    def forget_earlier(self) -> None:
        self._earlier = {}

    def roll_back(self, params: Sequence[Tensor]) -> None:
        """Undo `set_aside` and whatever part of a backward pass followed it."""
        for param in params:
            param.grad = self._earlier.get(param)
        for half in self._weights.halves:
            half.grad = None
        self.forget_earlier()

    @torch._disable_dynamo
    def unscale(
        self,
        params: Sequence[Tensor],
        factor: Scale,
        flag: Tensor | None,
        *,
        earlier_factor: float = 1.0,
        to_masters: bool = True,
        except_for: Collection[Tensor] = (),
    ) -> None:
        """gradient = new * factor + earlier * earlier_factor, for `params` and on the masters."""
        work = _Work(factor, earlier_factor, flag)
        if to_masters:
            self._plan_masters(work)
        earlier, self._earlier = self._earlier, {}
        params = [p for p in params if p not in except_for] if except_for else params
        if not earlier and (grads := _plain_gradients(params)):
            work.in_place, params = grads, []
        separate(params)
        for param in params:
            new, old = param.grad, earlier.get(param) if earlier else None
            if new is None:
                if old is not None:
                    param.grad = old if earlier_factor == 1 else old * earlier_factor
            elif new.is_sparse or new.is_complex() or (old is not None and old.is_sparse):
                param.grad = work.one_by_one(new, old, new.dtype)
            elif old is None:
                work.in_place.append(new)
            else:
                work.sums.append((new, old, new))
        work.run()

    def _plan_masters(self, work: "_Work") -> None:
        halves, masters = self._weights.halves, self._weights.masters
        if masters and masters[0].grad is None and not self.buffers.are_free_for(masters):
            self.buffers = _Buffers(masters)
        spares = self.buffers.views if self.buffers.masters is masters else [None] * len(masters)
        for half, master, spare in zip(halves, masters, spares, strict=True):
            if (new := half.grad) is None:
                continue
            old = master.grad
            if new.is_sparse or (old is not None and old.is_sparse):
                master.grad = work.one_by_one(new, old, master.dtype)
            elif old is None:
                master.grad = target = torch.empty_like(master) if spare is None else spare
                work.sources.append(new)
                work.targets.append(target)
            else:
                work.sums.append((new, old, old))


def _plain_gradients(params: Sequence[Tensor]) -> Operand | None:
    """Those that exist, if all are dense, real and apart. It takes no Python for each of them."""
    try:
        grads = present_gradients(params)
    except RuntimeError:  # some are sparse
        return None
    return grads if grads.layout.dtypes.issubset(FLOATS) and not share_memory([grads]) else None


def zero(params: Sequence[Tensor], set_to_none: bool) -> None:
    if set_to_none:
        for param in params:
            param.grad = None
    elif grads := [grad for param in params if (grad := param.grad) is not None]:
        with torch.no_grad():
            torch._foreach_zero_(grads)


def mark_as_computed(grad: Tensor) -> None:
    """If it starts with a zero, make that -0.0. Scaling and clipping keep it; `zero_` does not."""
    if (first := _first_element(grad)) is not None:
        first.masked_fill_(first == 0, -0.0)


def is_marked(grad: Tensor) -> bool:
    """Waits for the device."""
    return (first := _first_element(grad)) is not None and bool(first.signbit())


def _first_element(grad: Tensor) -> Tensor | None:
    plain = type(grad) is Tensor and grad.dtype in FLOATS and not grad.is_sparse
    return grad.data.as_strided((), ()) if plain and grad.numel() else None


def largest_magnitudes(grads: Sequence[Tensor]) -> Tensor:
    return lists.max_norms(list(map(_real_values, grads)))


def any_not_finite(grads: Sequence[Tensor]) -> bool:
    """Waits for the device."""
    return not largest_magnitudes(grads).isfinite().all()


def _real_values(grad: Tensor) -> Tensor:
    values = grad._values() if grad.is_sparse else grad
    return torch.view_as_real(values) if values.is_complex() else values


class _Work:
    """Collects the dense gradients, so that each kind of update is one launch."""

    def __init__(self, factor: Scale, earlier_factor: float, flag: Tensor | None) -> None:
        self._factor, self._earlier_factor, self._flag = factor, earlier_factor, flag
        self.sources: list[Tensor] = []
        self.targets: list[Tensor] = []
        self.in_place: list[Tensor] = []
        self.sums: list[tuple[Tensor, Tensor, Tensor]] = []  # new, earlier, target

    def run(self) -> None:
        for sources, targets in (self.sources, self.targets), (self.in_place, self.in_place):
            if sources:
                lists.scale(sources, targets, self._factor, found_inf=self._flag)
        if self.sums:
            new, old, sums = zip(*self.sums, strict=True)
            factors = self._factor, self._earlier_factor
            lists.axpby(new, old, sums, *factors, found_inf=self._flag, check="x")

    def one_by_one(self, new: Tensor, old: Tensor | None, dtype: torch.dtype) -> Tensor:
        """The sum for sparse and complex gradients."""
        new = new.detach().to(dtype, copy=True)  # sparse values may be another gradient's memory
        values = _real_values(new)
        lists.scale([values], [values], self._factor, found_inf=self._flag)
        if old is None:
            return new
        old = old.detach() * self._earlier_factor
        return new + old if old.is_sparse else old + new  # torch wants a dense term first


class _Buffers:
    """Room for the gradients of small masters, reused from step to step."""

    def __init__(self, masters: Sequence[Tensor]) -> None:
        self.masters = masters
        self.views: list[Tensor | None] = [None] * len(masters)
        small = [
            i
            for i, master in enumerate(masters)
            if _holders_of_storage
            and master.numel() <= _LARGEST_KEPT_GRADIENT
            and master.device == masters[0].device
        ]
        rooms = [-(-masters[i].numel() // 4) * 4 for i in small]  # keeps each on 16 bytes
        self._memory = masters[0].new_empty(sum(rooms)) if masters else torch.empty(0)
        if small:
            self._carve(small, rooms)
        self._used = list(filter(torch.is_tensor, self.views))
        self._holders = self._count_holders()

    def are_free_for(self, masters: Sequence[Tensor]) -> bool:
        """False if anybody kept an earlier step's gradient, or a view of it."""
        return masters is self.masters and self._count_holders() == self._holders

    def _carve(self, positions: Sequence[int], rooms: Sequence[int]) -> None:
        for i, room in zip(positions, self._memory.split(rooms), strict=True):
            self.views[i] = room.as_strided(self.masters[i].shape, self.masters[i].stride()).data

    def _count_holders(self) -> tuple[int | None, int]:
        storage = self._memory.untyped_storage()
        of_memory = _holders_of_storage and _holders_of_storage(storage._cdata)
        return of_memory, sum(map(sys.getrefcount, self._used))
