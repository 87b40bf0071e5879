"""Runs a whole training step as one CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apexjit.precision import containers
from apexjit.precision.forks import never_free_in_children
from apexjit.precision.optimizer import ScaledOptimizer


class _Recording(NamedTuple):
    conditions: object
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any
    rates: list[Tensor]  # each group's learning rate
    memory: list[object]  # what else it reads and writes, which must outlive it


class CapturedStep:
    """Calls `step` as usual until it has run `warmup` times alike, and from then on replays it.

    A call that differs from the recorded one in anything but its tensors' values runs as usual.
    """

    def __init__(
        self, step: Callable[..., Any], optimizers: Sequence[ScaledOptimizer], warmup: int
    ) -> None:
        self._step, self._optimizers, self._warmup = step, optimizers, warmup
        self._recording: _Recording | None = None
        self._stream: torch.cuda.Stream | None = None
        self._latest: object = None
        self._repeats = 0
        never_free_in_children(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        device = self._groups()[0]["params"][0].device
        if device.type != "cuda":
            return self._step(*args, **kwargs)
        recording = self._recording
        if recording:
            self._restore_rates(recording)
        conditions = self._conditions((args, kwargs))
        self._repeats = self._repeats + 1 if conditions == self._latest else 0
        self._latest = conditions
        if recording is None or conditions != recording.conditions:
            if self._repeats < self._warmup:
                return self._run(device, args, kwargs)
            recording = self._record(conditions, device, args, kwargs)
        for static, tensor in zip(recording.inputs, _tensors_in((args, kwargs)), strict=True):
            static.copy_(tensor.detach())
        recording.graph.replay()
        return containers.map_tensors(lambda output: output.clone(), recording.outputs)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self._optimizers for group in each.optimizer.param_groups]

    def _restore_rates(self, recording: _Recording) -> None:
        """A script may have assigned a number where the graph reads a tensor."""
        for group, rate in zip(self._groups(), recording.rates, strict=False):
            if group["lr"] is not rate:
                group["lr"] = rate.fill_(float(group["lr"]))

    def _conditions(self, arguments: object) -> object:
        """All that a graph takes for granted and that can be checked cheaply."""
        options = [
            {key: _identity(value) for key, value in group.items() if key not in ("params", "lr")}
            for group in self._groups()
        ]
        addresses = [each.addresses() for each in self._optimizers]
        return containers.outline(arguments, _kind), options, addresses

    def _run(self, device: torch.device, args: Any, kwargs: Any) -> Any:
        """On the stream that will be captured, as autograd and cuBLAS require."""
        self._stream = self._stream or torch.cuda.Stream(device)
        caller = torch.cuda.current_stream(device)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream):
                return self._call(*_copied_to(device, (args, kwargs)))
        finally:
            caller.wait_stream(self._stream)

    def _record(
        self, conditions: object, device: torch.device, args: Any, kwargs: Any
    ) -> _Recording:
        self._recording = None  # frees the earlier graph's memory
        args, kwargs = _copied_to(device, (args, kwargs))
        for group in self._groups():
            if not isinstance(group["lr"], Tensor):
                group["lr"] = torch.tensor(group["lr"], device=device)
        for each in self._optimizers:
            each.optimizer.zero_grad(set_to_none=True)  # so that the graph owns every gradient
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as a data loader's, go on using CUDA meanwhile.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            outputs = self._call(args, kwargs)
        inputs = _tensors_in((args, kwargs))
        rates = [group["lr"] for group in self._groups()]
        memory = [each.memory() for each in self._optimizers]
        self._recording = _Recording(conditions, graph, inputs, outputs, rates, memory)
        return self._recording

    def _call(self, args: Any, kwargs: Any) -> Any:
        return containers.map_tensors(Tensor.detach, self._step(*args, **kwargs))


def _copied_to(device: torch.device, value: Any) -> Any:
    return containers.map_tensors(lambda tensor: tensor.detach().to(device, copy=True), value)


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in containers.leaves(value) if isinstance(leaf, Tensor)]


def _kind(argument: Any) -> object:
    if isinstance(argument, Tensor):
        return argument.shape, argument.dtype
    if getattr(argument, "ndim", 0):
        raise TypeError(
            f"A captured step cannot follow the values in a {type(argument).__name__}. Pass a "
            "tensor, such as torch.as_tensor(array)."
        )
    return argument


def _identity(value: object) -> object:
    return value.data_ptr() if isinstance(value, Tensor) else value
