"""A bucket of parameters cut into one equal shard for each rank, and the traffic it causes."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from apexjit.distributed.collectives import Group, start_all_gather, start_reduce_scatter
from apexjit.distributed.layout import Layout, copy_all, round_up
from apexjit.runtime.plan import VECTOR

Finish = Callable[[], None]  # waits for a collective, and puts its result in place


class Dtypes(NamedTuple):
    state: torch.dtype
    grad_sync: torch.dtype
    param_sync: torch.dtype

    @classmethod
    def checked(cls, *dtypes: torch.dtype) -> "Dtypes":
        for dtype in dtypes:
            if dtype not in (torch.float32, torch.float16, torch.bfloat16):
                raise RuntimeError(f"{dtype} is not supported; use float32, float16 or bfloat16.")
        return cls(*dtypes)


class Ranks(NamedTuple):
    """The default group stays None. Holding it would keep its threads past its destruction."""

    world: Group  # everybody who trains these parameters
    sharers: Group  # who hold one copy of the state between them
    replicas: Group  # who hold the same shard as this rank; None if nobody does

    @classmethod
    def checked(cls, world: Group, sharers: Group, replicas: Group) -> "Ranks":
        sharers = sharers or world
        size, shards = dist.get_world_size(world), dist.get_world_size(sharers)
        copies = 1 if replicas is None else dist.get_world_size(replicas)
        if size != shards * copies or size < 1:
            raise RuntimeError(
                "This rank must be in each group, and the sizes of distributed_process_group "
                f"({shards}) and redundant_process_group ({copies}) must multiply to that of "
                f"process_group ({size})."
            )
        return cls(world, sharers, replicas)


class Fragment(NamedTuple):
    """The part of a parameter that lies in this rank's shard. Ranges count elements in memory."""

    param: Tensor
    place: int  # of the parameter in its bucket
    param_range: tuple[int, int]
    shard_range: tuple[int, int]  # with any padding that follows, so that fragments tile the shard


class ShardedBucket:
    def __init__(self, params: list[Tensor], dtypes: Dtypes, ranks: Ranks) -> None:
        self.params, self.dtypes, self.ranks = params, dtypes, ranks
        self.layout = Layout(params)
        sharers = dist.get_world_size(ranks.sharers)
        self.size = round_up(self.layout.size or 1, VECTOR * sharers)
        self.shard_size = self.size // sharers
        self._start = dist.get_rank(ranks.sharers) * self.shard_size
        self.fragments = self._find_fragments()
        self.grad_shard: Tensor | None = None  # all that has been reduced so far
        self.param_buffer: Tensor | None = None  # if the parameters are views of one
        self._grad_buffer: Tensor | None = None  # what this rank has yet to send
        self._grad_views: list[Tensor] = []  # if that is kept
        self._version_when_zero = -1

    def _find_fragments(self) -> list[Fragment]:
        firsts = [first - self._start for first, _ in self.layout.spans]
        lasts = [*firsts[1:], self.size - self._start]
        fragments = []
        for place, (param, first, last) in enumerate(zip(self.params, firsts, lasts, strict=True)):
            start, stop = max(first, 0), min(last, self.shard_size)
            if start < stop:
                own = min(start - first, param.numel()), min(stop - first, param.numel())
                fragments.append(Fragment(param, place, own, (start, stop)))
        return fragments

    def zeros(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=self.params[0].device)

    def pieces(self, shard: Tensor) -> Sequence[Tensor]:
        """A view for each fragment."""
        return shard.split_with_sizes([f.shard_range[1] - f.shard_range[0] for f in self.fragments])

    def shard_of(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """This rank's part of some tensors that are shaped like the parameters."""
        shard = self.zeros(self.shard_size, dtype)
        for _, place, (start, stop), (at, _) in self.fragments:
            shard[at : at + stop - start] = self.layout.flatten(tensors[place], place)[start:stop]
        return shard

    def gather(self, shard: Tensor) -> list[Tensor]:
        """The reverse of `shard_of`, as views of one new tensor. Collective."""
        whole = shard.new_empty(self.size)
        start_all_gather(whole, shard, self.ranks.sharers).wait()
        return self.layout.views(whole)

    # Gradients

    def keep_grad_buffer(self) -> None:
        """Hold the buffer for good, instead of from a pass's first gradient to its reduction."""
        self._grad_views = self.layout.views(self._filling())
        self.clear_unsent_grads()

    def _filling(self) -> Tensor:
        if self._grad_buffer is None:
            self._grad_buffer = self.zeros(self.size, self.dtypes.grad_sync)
        return self._grad_buffer

    def grad_view(self, place: int) -> Tensor:
        """Only for a buffer that is kept."""
        return self._grad_views[place]

    def take_grads(self) -> None:
        """Move the parameters' `.grad` into the buffer."""
        grads = {place: g for place, p in enumerate(self.params) if (g := p.grad) is not None}
        if not grads:
            return
        is_new = self._grad_buffer is None
        views = self._grad_views or self.layout.views(self._filling())
        targets, sources = [], []
        for place, grad in grads.items():
            self.params[place].grad = None
            if grad.is_sparse:
                views[place].add_(grad)
            elif grad.data_ptr() != views[place].data_ptr():
                targets.append(views[place])
                sources.append(grad)
        if is_new:
            copy_all(targets, sources)
        elif targets:
            torch._foreach_add_(targets, sources)
        self._version_when_zero = -1

    def has_unsent_grads(self) -> bool:
        buffer = self._grad_buffer
        return buffer is not None and buffer._version != self._version_when_zero

    def clear_unsent_grads(self) -> None:
        if self._grad_views:
            self._version_when_zero = self._filling().zero_()._version
        else:
            self._grad_buffer = None

    def multiply_grads(self, factor: float) -> None:
        self.take_grads()
        if self.has_unsent_grads():
            self._filling().mul_(factor)
        if self.grad_shard is not None:
            self.grad_shard = self.grad_shard.float().mul_(factor)  # float16 would underflow

    def start_reduction(self, divisor: int) -> Finish:
        whole = self._filling()
        if whole.dtype is torch.float16:  # whose sum may overflow where its mean does not
            whole, divisor = whole.div_(divisor), 1
        shard = whole.new_empty(self.shard_size)
        work = start_reduce_scatter(shard, whole, self.ranks.sharers)

        def finish() -> None:
            work.wait()
            self.clear_unsent_grads()
            if self.ranks.replicas is not None:
                dist.all_reduce(shard, group=self.ranks.replicas)
            if self.grad_shard is None:
                self.grad_shard = shard if divisor == 1 else shard.div_(divisor)
            else:
                self.grad_shard.add_(shard, alpha=1 / divisor)

        return finish

    # Parameters

    def move_params_into(self, buffer: Tensor) -> None:
        """Make each parameter of the buffer's dtype a view of it."""
        self.param_buffer = buffer
        for param, view in zip(self.params, self.layout.views(buffer), strict=True):
            if param.dtype is buffer.dtype:
                param.data = view.copy_(param.detach())

    def start_refresh(self, write: Callable[[Tensor], None]) -> Finish:
        """Have `write` fill this rank's shard of the new parameters, and gather the others."""
        whole = self.param_buffer
        if whole is None:
            whole = self.params[0].new_empty(self.size, dtype=self.dtypes.param_sync)
        shard = whole[self._start : self._start + self.shard_size]
        write(shard)
        work = start_all_gather(whole, shard, self.ranks.sharers)

        def finish() -> None:
            work.wait()
            views = self.layout.views(whole)
            apart = [p.data_ptr() != v.data_ptr() for p, v in zip(self.params, views, strict=True)]
            copy_all(compress(self.params, apart), compress(views, apart))

        return finish


class Pipeline:
    """Collectives in flight. Only a few may be, since each holds a whole bucket in memory."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._waiting: list[Finish] = []

    def add(self, finish: Finish) -> None:
        self._waiting.append(finish)
        self.drain(keep=self._depth)

    def drain(self, keep: int = 0) -> None:
        while len(self._waiting) > keep:
            self._waiting.pop(0)()
