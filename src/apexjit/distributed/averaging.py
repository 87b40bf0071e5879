"""Sums or averages gradients over all ranks, in buckets that leave while backward still runs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress, cycle
from operator import attrgetter, is_, methodcaller
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from apexjit.distributed.backward import Arrivals, BackwardObserver, Countdown
from apexjit.distributed.collectives import Group, require_same
from apexjit.distributed.layout import Layout, cut_into_buckets


@dataclass
class Arithmetic:
    """result = sum(gradient / predivide), times predivide / ranks if `average`."""

    average: bool = True
    predivide: float = 1.0
    in_float32: bool = False
    retain: bool = False  # leave the gradients as views of flat tensors


@dataclass
class Bucketing:
    """A bucket closes at `size` elements, or at a trigger."""

    size: float = math.inf
    triggers: Sequence[Tensor] = ()
    overlap: bool = False
    groups: Sequence[Group] = (None,)  # taken in turn

    def cut(self, params: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        triggers = set(map(id, self.triggers))
        return cut_into_buckets(
            params, self.size, lambda p: (p.device, _gradient_dtype(p)), triggers
        )


def _gradient_dtype(param: Tensor) -> torch.dtype:
    return getattr(param, "grad_dtype", None) or param.dtype


class Bucket:
    """A flat copy of some gradients, and after them a mark for each that this rank really has."""

    def __init__(self, params: list[Tensor], arithmetic: Arithmetic, group: Group) -> None:
        self.params, self._arithmetic, self._group = params, arithmetic, group
        self._dtype = wire = _gradient_dtype(params[0])
        if arithmetic.in_float32:
            wire = torch.promote_types(wire, torch.float32)
        self.layout = Layout(params, alignment=1) if arithmetic.retain else Layout(params)
        self._flat = params[0].new_zeros(self.layout.size + len(params), dtype=wire)
        self._views = self.layout.views(self._flat)
        self._marks = self._flat[self.layout.size :]
        self._work: Any = None

    @torch.no_grad()
    def start(self) -> None:
        views, grads = self._views, self._gradients()
        if any(map(_is_sparse, grads)):
            raise RuntimeError(
                "Sparse gradients cannot be reduced in buckets. Build the embedding with "
                "`sparse=False`, or use torch.nn.parallel.DistributedDataParallel."
            )
        if len(grads) == len(views):
            self._marks.fill_(1)
        else:
            present = [param.grad is not None for param in self.params]
            self._flat.zero_()
            self._marks.copy_(torch.tensor(present, device="cpu"))
            views = list(compress(views, present))
        if grads:
            torch._foreach_copy_(views, grads)
        if self._arithmetic.predivide != 1:
            self._flat[: self.layout.size].div_(self._arithmetic.predivide)
        self._work = dist.all_reduce(self._flat, group=self._group, async_op=True)

    def finish(self) -> Tensor | None:
        """Put the results in `.grad`. If they are retained, return the tensor that holds them."""
        self._work.wait()
        self._work = None
        values, views = self._flat[: self.layout.size], self._views
        divisor = dist.get_world_size(self._group) / self._arithmetic.predivide
        if self._arithmetic.average and divisor != 1:
            values.div_(divisor)
        params, grads = self.params, self._gradients()
        used = [True] * len(params)
        if len(grads) < len(params):  # only then does the host wait to learn what others used
            used = (self._marks != 0).tolist()
        if self._arithmetic.retain:
            retained = values.to(self._dtype, copy=True)
            for param, view in compress(
                zip(params, self.layout.views(retained), strict=True), used
            ):
                param.grad = view
            return retained
        if len(grads) < len(params):
            for param in compress(params, used):
                if param.grad is None:
                    param.grad = torch.empty_like(param, dtype=self._dtype)
            views, grads = list(compress(views, used)), self._gradients()
        if grads:
            torch._foreach_copy_(grads, views)
        return None

    def _gradients(self) -> list[Tensor]:
        return [grad for grad in map(_grad, self.params) if grad is not None]


_grad = attrgetter("grad")
_values = methodcaller("values")
_is_sparse = attrgetter("is_sparse")
_traits = attrgetter("requires_grad", "dtype", "device", "shape")


class Census:
    """A module's parameters, and a check that they still are, far cheaper than listing them."""

    def __init__(self, module: nn.Module) -> None:
        self.params: list[Tensor] = list(module.parameters())
        self._tables: list[Any] = [
            table for child in module.modules() for table in (child._parameters, child._modules)
        ]
        self._entries = self._current_entries()
        self._traits = list(map(_traits, self.params))

    def _current_entries(self) -> list[object]:
        return list(chain.from_iterable(map(_values, filter(None, self._tables))))

    def holds(self) -> bool:
        entries = self._current_entries()
        same = len(entries) == len(self._entries) and all(map(is_, entries, self._entries))
        return same and list(map(_traits, self.params)) == self._traits


class Averager(BackwardObserver):
    """Reduces a module's gradients on `reduce()`, or after `follow_backward()` in every pass.

    Buckets are cut at the end of the first pass, and again whenever the parameters change.
    """

    def __init__(self, module: nn.Module, arithmetic: Arithmetic, bucketing: Bucketing) -> None:
        super().__init__()
        self._module, self._arithmetic, self.bucketing = module, arithmetic, bucketing
        self._census = Census(module)
        self._following = False
        self._buckets: list[Bucket] | None = None
        self._countdown = Countdown([])
        self._arrivals = Arrivals()
        self.retained: list[Tensor] = []

    def follow_backward(self) -> None:
        self._following = True
        self.observe(self._census.params)

    def expect_backward(self, outputs: object) -> None:
        """See to it that a pass through these begins, even if every parameter was replaced."""
        if not self.observe_outputs(outputs) and not self._census.holds():
            # Under `functional_call` the module holds stand-ins, so the old ones stay watched.
            current = (param for param in self._module.parameters() if param.is_leaf)
            self.observe(chain(self._census.params, current))

    @torch.no_grad()
    def reduce(self) -> None:
        self.begin_pass()
        self.end_pass()

    def begin_pass(self) -> None:
        if self._countdown.released:  # the last pass failed midway, perhaps on this rank alone
            self._forget_buckets()
        if not self._census.holds():
            self._census = Census(self._module)
            self._forget_buckets()
            self.observe(self._census.params if self._following else ())
        self._countdown.restart()
        self._arrivals = Arrivals()

    def gradient_ready(self, param: Tensor) -> None:
        self._arrivals.append(key := id(param))
        for index in self._countdown.arrive(key):
            self._buckets[index].start()  # type: ignore[index]

    def end_pass(self) -> None:
        if self._countdown.overtaken:  # `.grad` is still this rank's own, so start again
            self._forget_buckets()
        if self._buckets is None:
            self._buckets = self._cut_buckets()
        for bucket in self._buckets[self._countdown.released :]:
            bucket.start()
        self.retained = [flat for bucket in self._buckets if (flat := bucket.finish()) is not None]
        self._countdown.released = 0

    def _forget_buckets(self) -> None:
        self._buckets, self._countdown = None, Countdown([])

    def _cut_buckets(self) -> list[Bucket]:
        trainable = {i: p for i, p in enumerate(self._census.params) if p.requires_grad}
        if not (params := list(trainable.values())):
            return []
        entries = [(i, p.shape, p.stride(), _gradient_dtype(p)) for i, p in trainable.items()]
        require_same("trainable parameters", entries, params[0].device, None)
        cut = self.bucketing.cut
        regular, irregular = self._arrivals.agree(params, None)
        if self.bucketing.overlap:
            early, late = list(cut(regular)), list(cut(irregular))
        else:
            early, late = [], list(cut(regular + irregular))
        self._countdown = Countdown(early)
        groups = cycle(self.bucketing.groups)
        return [Bucket(members, self._arithmetic, next(groups)) for members in early + late]
