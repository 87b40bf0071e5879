"""Takes gradients out of `.grad` during backward, and leaves each rank its shard of their sum."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from apexjit.distributed.backward import Arrivals, BackwardObserver, Countdown, when_task_ends
from apexjit.distributed.collectives import describe, require_same
from apexjit.distributed.layout import cut_into_buckets
from apexjit.distributed.sharding import Dtypes, Pipeline, Ranks, ShardedBucket
from apexjit.ops import lists


@dataclass
class Traffic:
    dtypes: Dtypes  # unless a parameter is placed with others
    ranks: Ranks
    average: bool
    overlap: bool
    bucket_bytes: float
    depth: int  # buckets in flight


class Scatterer(BackwardObserver):
    """A round reduces every bucket once. Each backward pass makes one, unless it is `paused`.

    A gradient can be taken only once, so the newest to follow a parameter retires any other.
    """

    _active: ClassVar[WeakSet["Scatterer"]] = WeakSet()

    def __init__(self, traffic: Traffic, on_new_bucket: Callable[[ShardedBucket], None]) -> None:
        super().__init__()
        self.traffic, self._on_new_bucket = traffic, on_new_bucket
        self.params: list[Tensor] = []
        self.places: dict[int, tuple[ShardedBucket, int]] = {}  # by the parameter's id
        self._early: list[ShardedBucket] = []  # which may leave before backward ends
        self._late: list[ShardedBucket] = []
        self._countdown, self._arrivals = Countdown([]), Arrivals()
        self._trainable: list[bool] = []  # when the countdown was made
        self._pipeline = Pipeline(traffic.depth)
        self.is_paused = False
        self._round_due = True  # on every rank alike, whichever gradients it has
        self._agreed = False
        self._squares: Tensor | None = None

    @property
    def buckets(self) -> list[ShardedBucket]:
        return self._early + self._late

    def follow(self, params: Iterable[Tensor]) -> None:
        self.params = list({id(param): param for param in params}.values())
        own = set(map(id, self.params))
        for other in [other for other in self._active if not own.isdisjoint(map(id, other.params))]:
            other.observe(())
            self._active.remove(other)
        self._active.add(self)
        self.observe(self.params)
        self._agreed = False

    def unplaced(self, params: Iterable[Tensor]) -> list[Tensor]:
        return list({id(param): param for param in params if id(param) not in self.places}.values())

    @torch.no_grad()
    def place(self, params: Iterable[Tensor], dtypes: Dtypes, late: bool = False) -> None:
        """Put those that are in no bucket yet into new ones, in this order."""
        size = self.traffic.bucket_bytes / dtypes.grad_sync.itemsize
        for members in cut_into_buckets(self.unplaced(params), size):
            bucket = ShardedBucket(members, dtypes, self.traffic.ranks)
            (self._late if late else self._early).append(bucket)
            self.places |= {id(param): (bucket, place) for place, param in enumerate(members)}
            self._agreed, self._round_due = False, True
            self._on_new_bucket(bucket)

    def agree(self) -> None:
        """Place what is left in the order of the last pass, and check that all ranks match."""
        if self._agreed:
            return
        group, device = self.traffic.ranks.world, self.params[0].device
        if params := self.unplaced(self.params):
            require_same("optimizer's parameters", describe(params), device, group)
            regular, irregular = self._arrivals.agree(params, group)
            self.place(regular, self.traffic.dtypes)
            self.place(irregular, self.traffic.dtypes, late=True)
        number = {id(param): i for i, param in enumerate(self.params)}
        entries = [
            ([number[id(p)] for p in b.params], b.layout.shapes, b.layout.strides, b.dtypes)
            for b in self.buckets
        ]
        require_same("optimizer's buckets", entries, device, group)
        self._make_countdown()
        self._agreed = True

    def _make_countdown(self) -> None:
        self._trainable = [param.requires_grad for param in self.params]
        self._countdown = Countdown([p for p in b.params if p.requires_grad] for b in self._early)

    @contextmanager
    def paused(self, keep_taking: bool) -> Iterator[None]:
        previous = self.listening, self.is_paused
        self.listening, self.is_paused, self._round_due = keep_taking, True, True
        try:
            yield
        finally:
            self.listening, self.is_paused = previous
            self._round_due = True

    # Backward

    @property
    def _reducing(self) -> bool:
        return self.traffic.overlap and not self.is_paused

    def begin_pass(self) -> None:
        self._recover()
        if self._trainable != [param.requires_grad for param in self.params]:
            self._make_countdown()
        self._arrivals, self._round_due = Arrivals(), True

    def gradient_ready(self, param: Tensor) -> None:
        self._arrivals.append(key := id(param))
        for index in self._countdown.arrive(key) if self._agreed else ():
            if self._reducing:
                self._reduce(self._early[index])
            else:
                self._early[index].take_grads()

    def end_pass(self) -> None:
        if not self._countdown.overtaken:  # a wrapper's pass may end before ours or after it
            _refuse_returned_grads(self._early[: self._countdown.released])
            when_task_ends(lambda: _refuse_returned_grads(self.buckets))
        if self._reducing:
            self._finish_round()
            return
        self.agree()
        for bucket in self.buckets:
            bucket.take_grads()
        self._countdown.restart()

    def _reduce(self, bucket: ShardedBucket) -> None:
        bucket.take_grads()
        divisor = dist.get_world_size(self.traffic.ranks.world) if self.traffic.average else 1
        self._pipeline.add(bucket.start_reduction(divisor))

    def _finish_round(self) -> None:
        self.agree()
        for bucket in self.buckets[self._countdown.released :]:
            self._reduce(bucket)
        self._pipeline.drain()
        self._countdown.restart()
        self._round_due, self._squares = False, None

    def _recover(self) -> None:
        if self._countdown.released:  # the last pass failed midway, perhaps on this rank alone
            self._agreed = False
            self._pipeline.drain()
        self._countdown.restart()

    # Between passes

    @torch.no_grad()
    def sync(self) -> None:
        """Make a round unless every gradient has been through one."""
        if self not in self._active:
            raise RuntimeError(
                "A newer DistributedFusedAdam has taken over parameters of this one, and gets "
                "their gradients. Give each parameter to one optimizer, or use the newer."
            )
        self._recover()
        unsent = any(map(ShardedBucket.has_unsent_grads, self.buckets))
        stray = any(param.grad is not None for param in self.params)
        if self._round_due or not self._agreed or unsent or stray:
            self._finish_round()

    @torch.no_grad()
    def clear(self) -> None:
        self._recover()
        for param in self.params:
            param.grad = None
        for bucket in self.buckets:
            bucket.clear_unsent_grads()
            bucket.grad_shard = None
        self._round_due, self._squares = True, None

    @torch.no_grad()
    def multiply(self, factor: float) -> None:
        """Multiply every gradient, wherever it is on its way."""
        for bucket in self.buckets:
            bucket.multiply_grads(factor)
        for param in self.unplaced(self.params):
            if param.grad is not None:
                param.grad.mul_(factor)
        self._squares = None

    def norm(self, params: Sequence[Tensor] | None = None, afresh: bool = False) -> Tensor:
        """The L2 norm of these parameters' whole gradients. One collective serves every subset."""
        self.sync()
        if self._squares is None or afresh:
            self._squares = torch.cat([self._local_squares(bucket) for bucket in self.buckets])
            dist.all_reduce(self._squares, group=self.traffic.ranks.sharers)
        if params is None:
            return self._squares.sum().sqrt()
        chosen = set(map(id, params))
        mask = [id(param) in chosen for bucket in self.buckets for param in bucket.params]
        on_device = torch.tensor(mask, device="cpu").to(self._squares.device, non_blocking=True)
        return self._squares.where(on_device, 0).sum().sqrt()

    @staticmethod
    def _local_squares(bucket: ShardedBucket) -> Tensor:
        assert bucket.grad_shard is not None
        pieces = dict.fromkeys(range(len(bucket.params)), bucket.grad_shard[:0])
        places = (fragment.place for fragment in bucket.fragments)
        pieces.update(zip(places, bucket.pieces(bucket.grad_shard), strict=True))
        return lists.squared_norms(list(pieces.values()))


def _refuse_returned_grads(emptied: Iterable[ShardedBucket]) -> None:
    if any(param.grad is not None for bucket in emptied for param in bucket.params):
        raise RuntimeError(
            "Gradients that DistributedFusedAdam had taken were put back during backward, and "
            "would count twice. It reduces them itself: do not wrap the model in "
            "DistributedDataParallel as well."
        )
