"""Follows backward passes: when one begins, when each gradient arrives, and when it ends."""

import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from apexjit.distributed.collectives import Group, first_ranks


class BackwardObserver(ABC):
    """The nested passes that reentrant checkpointing makes count as part of the outer one.

    A pass that raises never ends. The hooks go away with the observer.
    """

    def __init__(self) -> None:
        self.listening = True
        self._hooks: dict[int, tuple[Tensor, RemovableHandle]] = {}
        # Only autograd holds a pass, so one that fails is forgotten together with its task.
        self._running: Callable[[], _Pass | None] = lambda: None
        weakref.finalize(self, _unhook, self._hooks)

    @abstractmethod
    def begin_pass(self) -> None: ...

    @abstractmethod
    def gradient_ready(self, param: Tensor) -> None: ...

    @abstractmethod
    def end_pass(self) -> None: ...

    def observe(self, params: Iterable[Tensor]) -> None:
        """Watch these parameters and no others. Frozen ones count too, as they may thaw."""
        observer = weakref.ref(self)

        def hook(param: Tensor) -> None:
            if (self := observer()) is not None and self.listening:
                running = self._running() or self._begin()
                if running.rejoining:
                    running.end_with_task()
                if param.is_cuda:
                    running.follow_stream(param.get_device())
                self.gradient_ready(param)

        wanted = {id(p): p for p in params if p.is_floating_point() or p.is_complex()}
        for key in self._hooks.keys() - wanted.keys():
            self._hooks.pop(key)[1].remove()
        for key in wanted.keys() - self._hooks.keys():
            param, trainable = wanted[key], wanted[key].requires_grad
            self._hooks[key] = (
                param,
                param.requires_grad_().register_post_accumulate_grad_hook(hook),
            )
            param.requires_grad_(trainable)

    def observe_outputs(self, outputs: object) -> bool:
        """Count a `backward()` through these even if it reaches no parameter. False if none can."""
        observer = weakref.ref(self)

        def hook(_: object) -> None:
            accumulates = torch.autograd._is_checkpoint_valid()  # False in `autograd.grad`
            if accumulates and (self := observer()) and self.listening and not self._running():
                self._begin()

        nodes = [o.grad_fn for o in tree_leaves(outputs) if isinstance(o, Tensor) and o.grad_fn]
        for node in nodes:
            node.register_prehook(hook)
        return bool(nodes)

    def _begin(self) -> "_Pass":
        running = _Pass(self)
        self._running = weakref.ref(running)
        running.end_with_task()
        with torch.no_grad():
            self.begin_pass()
        return running


def when_task_ends(callback: Callable[[], None]) -> None:
    """Run after the callbacks that the running autograd task has so far."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _unhook(hooks: dict[int, tuple[Tensor, RemovableHandle]]) -> None:
    for _, handle in hooks.values():
        handle.remove()


class _Pass:
    def __init__(self, observer: BackwardObserver) -> None:
        self._observer = observer
        self.rejoining: list[RemovableHandle] = []  # hooks that carry it into the outer task
        self._stream: Any = None
        self._raw_stream = -1

    def end_with_task(self, *_: object) -> None:
        while self.rejoining:
            self.rejoining.pop().remove()
        when_task_ends(self._task_ended)

    def follow_stream(self, device: int) -> None:
        """Let the current stream read the gradients that arrived on other streams."""
        if (raw := torch._C._cuda_getCurrentRawStream(device)) != self._raw_stream:
            stream = torch.cuda.current_stream(device)
            if self._stream is not None:
                stream.wait_stream(self._stream)
            self._stream, self._raw_stream = stream, raw

    def _task_ended(self) -> None:
        outer = torch._C._current_autograd_node()  # which ran this task inside its own backward
        if following := [node for node, _ in outer.next_functions if node] if outer else []:
            self.rejoining = [node.register_prehook(self.end_with_task) for node in following]
            return
        self._observer._running = lambda: None
        with torch.no_grad():
            self._observer.end_pass()


class Arrivals(list[int]):
    """The ids of parameters, in the order of their gradients in a pass."""

    def agree(self, params: Sequence[Tensor], group: Group) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters whose gradient came once on the first rank, in order; and the others."""
        counts = Counter(self)
        turns = {key: turn for turn, key in enumerate(self) if counts[key] == 1}
        agreed = first_ranks([turns.get(id(p), -1) for p in params], params[0].device, group)
        ordered = sorted(range(len(params)), key=agreed.__getitem__)
        irregular = agreed.count(-1)
        return [params[i] for i in ordered[irregular:]], [params[i] for i in ordered[:irregular]]


class Countdown:
    """Releases buckets strictly in order, each once all its gradients have arrived."""

    def __init__(self, buckets: Iterable[Sequence[Tensor]]) -> None:
        self._members = [frozenset(map(id, params)) for params in buckets]
        self._bucket_of = {key: i for i, members in enumerate(self._members) for key in members}
        self.restart()

    def restart(self) -> None:
        self._awaited = list(map(set, self._members))
        self.released = 0
        self.overtaken = False  # a gradient grew after its bucket had left

    def arrive(self, key: int) -> Sequence[int]:
        """The buckets that may leave now that the parameter with this id has its gradient."""
        if (index := self._bucket_of.get(key)) is None:
            return ()
        awaited = self._awaited[index]
        awaited.discard(key)
        if awaited:
            return ()
        first = self.released
        self.overtaken |= index < first
        while self.released < len(self._awaited) and not self._awaited[self.released]:
            self.released += 1
        return range(first, self.released)
