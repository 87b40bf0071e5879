"""Repeats a function's allocations and launches without running its Python again.

Checking shapes, choosing a launch shape and finding a kernel's variant cost the host more than
the launches do, and give the same answer on every training step.
"""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from itertools import accumulate
from math import gcd
from operator import itemgetter
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from apexjit.runtime import driver

Results = tuple[Tensor | None, ...]
F = TypeVar("F", bound=Callable[..., Results])

_guards: Any = torch._C._dynamo.guards  # native helpers that Inductor's generated code relies on
_address = Tensor.data_ptr

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty"}
_VIEWS = {"contiguous", "detach", "flatten", "reshape", "t", "to", "view"}
_QUESTIONS = {
    *("__get__", "__len__", "_is_zerotensor", "data_ptr", "dim", "element_size", "get_device"),
    *("is_contiguous", "is_floating_point", "is_neg", "numel", "size", "stride"),
    "untyped_storage",
}
_GRAIN = 512  # bytes, as in torch's allocator
_MAX_SIGNATURES = 256
_MAX_SCRIPTS_FOR_A_SIGNATURE = 8


def _picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """`itemgetter`, but it always returns a tuple."""
    return itemgetter(*indices) if len(indices) > 1 else lambda row: tuple(row[i] for i in indices)


class _Recorder(TorchFunctionMode):
    """Notes a call's allocations, and whether it did anything that a script would leave out."""

    def __init__(self) -> None:
        super().__init__()
        self.allocated: list[Tensor] = []
        self.complete = True

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), func.__name__
        if name in _ALLOCATIONS:
            self.allocated.append(result)
        elif name in _VIEWS:
            self.complete &= result.data_ptr() == args[0].data_ptr()
        else:
            self.complete &= name in _QUESTIONS and not isinstance(result, Tensor)
        return result


class _Script:
    """One recorded call. Raises LookupError if an address or a result is no known tensor."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        allocated: Sequence[Tensor],
        launches: Sequence[driver.Launch],
        results: Sequence[Tensor | None],
    ) -> None:
        self._device = inputs[0].get_device()
        returned = set(map(id, results))
        outputs = [tensor for tensor in allocated if id(tensor) in returned]
        scratch = [tensor for tensor in allocated if id(tensor) not in returned]
        self._allocations = [_allocation(t.shape, t.stride(), t.dtype) for t in outputs]
        # All scratch tensors share one allocation, which comes last.
        rooms = (-(-t.untyped_storage().nbytes() // _GRAIN) * _GRAIN for t in scratch)
        *self._offsets, size = accumulate(rooms, initial=0)
        self._scratch = _allocation([size], [1], torch.uint8) if scratch else None

        addresses = [tensor.data_ptr() for tensor in (*inputs, *outputs, *scratch)]
        slots = {address: i for i, address in enumerate(addresses) if addresses.count(address) == 1}
        self._numbers: list[float] = []
        self._launches = []
        for work, grid, values in launches:
            picks = []
            for value, code in zip(values, work.layout, strict=False):
                if code == "P" and value:
                    picks.append(slots[value])
                else:
                    picks.append(len(addresses) + len(self._numbers))
                    self._numbers.append(value)
            self._launches.append((work.send, grid, _picker(picks)))
        self._stream = launches[0][0].direct_stream
        places = {id(item): i for i, item in enumerate([None, *inputs, *outputs])}
        self._results = _picker([places[id(result)] for result in results])

    def run(self, inputs: Sequence[Tensor], addresses: list[Any]) -> Results | None:
        """The results, or None where the recording does not apply. Extends `addresses`."""
        if torch._C._cuda_getDevice() != self._device or (stream := self._stream()) is None:
            return None
        tensors = [None, *inputs]
        for allocate in self._allocations:
            tensors.append(output := allocate())
            addresses.append(output.data_ptr())
        if self._scratch:
            scratch = self._scratch()
            addresses += map(scratch.data_ptr().__add__, self._offsets)
        addresses += self._numbers
        for send, grid, pick in self._launches:
            send(stream, grid, pick(addresses))
        return self._results(tensors)


def _allocation(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Callable[[], Tensor]:
    return partial(_guards._empty_strided_cuda, tuple(shape), tuple(strides), dtype)


def _record(
    function: Callable[..., Any], args: Sequence[object], inputs: Sequence[Tensor]
) -> tuple[Any, _Script | None]:
    with _Recorder() as recorder, driver.recording() as log:
        results = function(*args)
    on_one_gpu = len({tensor.device for tensor in (*inputs, *recorder.allocated)}) == 1
    launches = list(filter(None, log))
    try:
        if recorder.complete and launches and launches == log and on_one_gpu:
            return results, _Script(inputs, recorder.allocated, launches, results)
    except LookupError:
        pass
    return results, None


def replayed(function: F) -> F:
    """For a function that only checks its arguments, allocates with `empty` and launches kernels.

    It takes tensors, the first of which is its first argument, and hashable values; it depends on
    nothing else, and returns a tuple of tensors and Nones. A call that does anything more with a
    tensor, such as copying a strided one, is noticed and is never replayed.
    """
    pickers: dict[tuple[type, ...], tuple[Any, Any]] = {}
    scripts: dict[object, list[tuple[Callable[..., bool], _Script | None]]] = {}

    @wraps(function)
    def call(*args: Any) -> Any:
        kinds = tuple(map(type, args))
        if kinds not in pickers:
            tensors = [i for i, kind in enumerate(kinds) if issubclass(kind, Tensor)]
            others = [i for i in range(len(kinds)) if i not in tensors]
            pickers[kinds] = _picker(tensors), _picker(others)
        pick_tensors, pick_others = pickers[kinds]
        inputs = pick_tensors(args)
        addresses = list(map(_address, inputs))
        misaligned = gcd(*addresses) & 15 and tuple(address & 15 for address in addresses)
        signature = kinds, args[0].shape, pick_others(args), misaligned
        known = scripts.get(signature)
        if known is None:  # recording is slow, so wait and see whether this call comes again
            if len(scripts) >= _MAX_SIGNATURES:
                scripts.clear()
            scripts[signature] = []
            return function(*args)
        for fits, script in known:
            if fits(*inputs):
                return (script and script.run(inputs, addresses)) or function(*args)
        if len(known) >= _MAX_SCRIPTS_FOR_A_SIGNATURE:
            return function(*args)
        guard = _guards.TensorGuards(*inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        if not guard.check(*inputs):  # it refuses a tensor that is passed twice
            return function(*args)
        results, script = _record(function, args, inputs)
        known.append((guard.check, script))
        return results

    return cast(F, call)
