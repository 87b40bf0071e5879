"""Data parallelism: every rank holds the whole model, and gradients are averaged."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import apex_C
from apexjit.distributed.averaging import Arithmetic, Averager, Bucketing
from apexjit.distributed.collectives import broadcast_parameters, require_process_group
from apexjit.precision.distributed import watch

# Assigning to one of these takes effect from the next pass.
_OPTIONS = frozenset(
    {
        "message_size",
        "delay_allreduce",
        "allreduce_trigger_params",
        "retain_allreduce_buffers",
        "allreduce_always_fp32",
        "gradient_average",
        "gradient_predivide_factor",
    }
)


class DistributedDataParallel(nn.Module):
    """Copies rank 0's parameters to all ranks, then reduces `.grad` within every `backward()`.

    A parameter that only some ranks used counts as having a zero gradient on the others. Buffers
    are never synchronised, and arguments are not moved to the module's device.

    Args:
        message_size: A bucket of gradients leaves once it holds this many elements.
        delay_allreduce: Reduce at the end of backward instead of during it.
        allreduce_trigger_params: Close buckets at these parameters instead of by size.
        retain_allreduce_buffers: Leave the gradients as views of `allreduce_buffers`.
        allreduce_always_fp32: Reduce 16-bit gradients in float32.
        allreduce_communicators: `(groups, streams)`. Buckets take the groups in turn; torch runs
            each on a stream of its own.
        gradient_average: Take the mean over ranks rather than the sum.
        gradient_predivide_factor: Divide by this before summing, so that float16 cannot overflow.
            The mean makes up for it; the sum does not.
    """

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10000000,
        delay_allreduce: bool = False,
        shared_param: None = None,
        allreduce_trigger_params: Iterable[Tensor] | None = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: tuple[Sequence[Any], Sequence[Any]] | None = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: float | None = None,
        prof: bool = False,
    ) -> None:
        super().__init__()
        if shared_param is not None:
            raise ValueError("Shared parameters need no option: leave `shared_param` out.")
        if delay_allreduce and (allreduce_trigger_params is not None or num_allreduce_streams > 1):
            raise ValueError(
                "`delay_allreduce=True` reduces everything at once, so it cannot be combined with "
                "`allreduce_trigger_params` or with `num_allreduce_streams` above 1."
            )
        if not 0 < gradient_predivide_factor < math.inf:
            raise ValueError(
                f"`gradient_predivide_factor` must be positive, not {gradient_predivide_factor}."
            )
        groups, streams = allreduce_communicators or ([None] * num_allreduce_streams,) * 2
        if not len(groups) == len(streams) == num_allreduce_streams > 0:
            raise ValueError(
                f"`num_allreduce_streams` is {num_allreduce_streams}. It must be positive, and "
                "`allreduce_communicators` must hold that many groups and that many streams."
            )
        require_process_group("DistributedDataParallel")
        self.module = module
        self.world_size = float(dist.get_world_size())
        self.message_size = message_size
        self.delay_allreduce = delay_allreduce
        self.allreduce_trigger_params = (
            None if allreduce_trigger_params is None else list(allreduce_trigger_params)
        )
        self.retain_allreduce_buffers = retain_allreduce_buffers
        self.allreduce_always_fp32 = allreduce_always_fp32
        self.num_allreduce_streams = num_allreduce_streams
        self.gradient_average = gradient_average
        self.gradient_predivide_factor = gradient_predivide_factor
        self.prof = prof
        broadcast_parameters(module.parameters())
        self._attach(groups, listening=True)

    def _attach(self, groups: Sequence[Any], listening: bool) -> None:
        arithmetic = Arithmetic(
            self.gradient_average,
            self.gradient_predivide_factor,
            self.allreduce_always_fp32,
            self.retain_allreduce_buffers,
        )
        triggers, overlap = self.allreduce_trigger_params, not self.delay_allreduce
        size = self.message_size if overlap and triggers is None else math.inf
        bucketing = Bucketing(size, triggers or (), overlap, groups)
        self._averager = Averager(self.module, arithmetic, bucketing)
        self._averager.listening = listening
        self._averager.follow_backward()
        watch(self)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _OPTIONS and (averager := vars(self).get("_averager")):
            self._attach(averager.bucketing.groups, averager.listening)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        outputs = self.module(*inputs, **kwargs)
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            self._averager.expect_backward(outputs)
        return outputs

    @property
    def allreduce_buffers(self) -> list[Tensor]:
        """With `retain_allreduce_buffers`, the flat gradients of the last reduced pass."""
        return self._averager.retained

    @property
    def require_backward_grad_sync(self) -> bool:
        return self._averager.listening

    def enable_allreduce(self) -> None:
        """The next backward pass reduces everything that has accumulated."""
        self._averager.listening = True

    def disable_allreduce(self) -> None:
        """Let gradients accumulate on each rank."""
        self._averager.listening = False

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {"_listening": state.pop("_averager").listening}

    def __setstate__(self, state: dict[str, Any]) -> None:
        listening = state.pop("_listening")
        super().__setstate__(state)
        self._attach([None], listening)  # process groups cannot be copied


class Reducer:
    """Averages over all ranks when told to: a module's gradients, or some nested tensors.

    Given a module, it first copies rank 0's parameters to all ranks.
    """

    def __init__(self, module_or_grads_list: Any) -> None:
        require_process_group("Reducer")
        self.module: nn.Module | None = None
        if isinstance(module_or_grads_list, nn.Module):
            self.module = module_or_grads_list
            broadcast_parameters(self.module.parameters())
            self._averager = Averager(self.module, Arithmetic(), Bucketing())
        else:
            self.grads = list(_tensors_in(module_or_grads_list))

    def reduce(self) -> None:
        if self.module is None:
            flat_dist_call(self.grads, dist.all_reduce)
        else:
            self._averager.reduce()
            frozen = (p.grad for p in self.module.parameters() if not p.requires_grad)
            flat_dist_call([grad for grad in frozen if grad is not None], dist.all_reduce)


def _tensors_in(nested: Any) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, Iterable) and not isinstance(nested, str):
        for entry in nested.values() if isinstance(nested, dict) else nested:
            yield from _tensors_in(entry)


def flatten(bucket: Sequence[Tensor]) -> Tensor:
    return apex_C.flatten(bucket)


def unflatten(coalesced: Tensor, bucket: Sequence[Tensor]) -> list[Tensor]:
    return apex_C.unflatten(coalesced, bucket)


def split_by_type(tensors: Iterable[Tensor]) -> OrderedDict[str, list[Tensor]]:
    buckets: OrderedDict[str, list[Tensor]] = OrderedDict()
    for tensor in tensors:
        buckets.setdefault(tensor.type(), []).append(tensor)
    return buckets


def split_half_float_double(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """A list for each type: CUDA float16, float32 and float64 first, and then any others."""
    buckets = split_by_type(tensors)
    first = (f"torch.cuda.{name}Tensor" for name in ("Half", "Float", "Double"))
    return [*(buckets.pop(name) for name in first if name in buckets), *buckets.values()]


@torch.no_grad()
def apply_flat_dist_call(
    bucket: Sequence[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """Run `call(flat, *extra_args)` on tensors of one type. An `all_reduce` gives the mean."""
    arguments = tuple(extra_args or ())
    flat = flatten(bucket)
    if call is dist.all_reduce and not (flat.is_floating_point() or flat.is_complex()):
        raise RuntimeError(f"A {flat.dtype} tensor cannot hold a mean. Convert it with `.float()`.")
    if isinstance(work := call(flat, *arguments), dist.Work):
        work.wait()
    if call is dist.all_reduce:
        flat /= max(dist.get_world_size(*arguments[1:2]), 1)  # -1 outside the group
    torch._foreach_copy_(list(bucket), unflatten(flat, bucket))


def flat_dist_call(
    tensors: Iterable[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """`apply_flat_dist_call` for tensors of any types."""
    for bucket in split_by_type(tensors).values():
        apply_flat_dist_call(bucket, call, extra_args)
