"""Shows torch's profiler what it cannot see: modules, NVTX ranges and apexjit's operators."""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import _profiler_enabled
from torch.compiler import is_compiling
from torch.nn.modules import module as modules
from torch.profiler import record_function

from apexjit.ops import (
    channel_norm,
    cross_entropy,
    dense_layer,
    focal_loss,
    index_mul,
    larc,
    lists,
    mirror,
    norm,
    rope,
    softmax,
)
from apexjit.ops.optimizers import adagrad, adam, lamb, novograd, remainders, sgd
from apexjit.ops.optimizers.updates import PARAMS
from apexjit.profiling.costs import LIST_OPERATOR
from apexjit.profiling.trace import escaped
from apexjit.runtime.plan import Group
from apexjit.runtime.walker import Constants, ListOp

Function = Callable[..., Any]

# They skip the dispatcher, where the profiler listens. Marking them from outside keeps them free
# of any cost in a program that is never profiled.
OPERATORS = {
    "norm_forward": (norm, "forward"),
    "norm_backward": (norm, "backward"),
    "softmax_forward": (softmax, "forward"),
    "softmax_backward": (softmax, "backward"),
    "cross_entropy_forward": (cross_entropy, "forward"),
    "cross_entropy_backward": (cross_entropy, "backward"),
    "focal_loss_forward": (focal_loss, "forward"),
    "focal_loss_backward": (focal_loss, "backward"),
    "channel_norm_forward": (channel_norm, "forward"),
    "channel_norm_backward": (channel_norm, "backward"),
    "index_mul_forward": (index_mul, "forward"),
    "index_mul_backward": (index_mul, "backward"),
    "activation_backward": (dense_layer, "_fused_before_activation"),
    "activation": (dense_layer, "_fused_activation"),
    "rope": (rope, "forward"),
}
# Each one's name and the lists that it writes without reading; None if that depends on the values.
LIST_OPERATORS: dict[ListOp, tuple[str, Sequence[int] | None]] = {
    lists._SCALE: ("scale", [1]),
    lists._AXPBY: ("axpby", [2]),
    lists._SQUARES: ("l2norm", []),
    lists._MAXIMA: ("maxnorm", []),
    lists._CLIP: ("clip", None),
    mirror._ADOPT: ("adopt", None),
    mirror._PUBLISH: ("publish", [0]),
    larc._LARC: ("larc", []),
    adagrad._ADAGRAD: ("adagrad", []),
    adam._ADAM: ("adam", [5]),
    remainders._ADAM: ("adam", [2]),
    lamb._PROPOSE: ("lamb_stage1", [5]),
    lamb._APPLY: ("lamb_stage2", []),
    novograd._NOVOGRAD: ("novograd", []),
    sgd._SGD: ("sgd", []),
    sgd._PLAIN_SGD: ("sgd", []),
}


class _OpenRanges(threading.local):
    def __init__(self) -> None:
        self.ranges: list[record_function] = []
        self.modules: list[tuple[nn.Module, record_function]] = []


_open = _OpenRanges()


def mark_everything() -> ExitStack:
    """Put the marks in place. Closing the result removes those that were not there before."""
    undo = ExitStack()
    for name, (module, attribute) in OPERATORS.items():
        undo.callback(_patch(module, attribute, _inside(partial(_operator, f"apexjit::{name}"))))
    undo.callback(_patch(ListOp, "_run", _inside(_list_operator)))
    undo.callback(_patch(dense_layer, "means_for", _through_torch))
    # Wrapping `Module.__call__` instead would give Dynamo one frame to compile for all modules.
    if _enter_module not in modules._global_forward_pre_hooks.values():
        undo.enter_context(modules.register_module_forward_pre_hook(_enter_module))
        undo.enter_context(modules.register_module_forward_hook(_leave_module, always_call=True))
        undo.callback(_open.modules.clear)  # the second hook misses a KeyboardInterrupt
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Using `torch.compile.* global hooks on modules")
    undo.callback(_patch(torch.cuda.nvtx, "range_push", _pushing))
    undo.callback(_patch(torch.cuda.nvtx, "range_pop", _popping))
    return undo


def mark_function(owner: Any, name: str) -> None:
    """Record the calls of `owner.name` as an operator, inside a module that is named `owner`."""
    if not callable(function := getattr(owner, name)):
        raise TypeError(
            f"{name} is a {type(function).__name__}, and only functions can be wrapped."
        )
    label = getattr(owner, "__name__", type(owner).__name__)

    @contextmanager
    def marked(*args: Any, **kwargs: Any) -> Iterator[None]:
        with _scope(label), _operator(escaped(f"{label}::{name}"), *args, **kwargs):
            yield

    _patch(owner, name, _inside(marked))


def _patch(owner: Any, name: str, wrap: Callable[[Function], Function]) -> Callable[[], None]:
    """Wrap a function unless it has been already. Returns the way back."""
    original = (
        inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)
    )
    binding = type(original) if isinstance(original, classmethod | staticmethod) else None
    function = original.__func__ if binding else original
    if getattr(function, "_marked", False):
        return lambda: None
    wrapper: Any = wraps(function)(wrap(function))
    wrapper._marked = True
    setattr(owner, name, binding(wrapper) if binding else wrapper)
    return partial(setattr, owner, name, original)


def _inside(mark: Function) -> Callable[[Function], Function]:
    """`mark` takes the function's arguments, and returns the range to run it in."""

    def wrap(function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not _profiler_enabled():
                return function(*args, **kwargs)
            with mark(*args, **kwargs):
                return function(*args, **kwargs)

        return call

    return wrap


def _through_torch(means_for: Function) -> Function:
    """While profiling, have torch call cuBLAS, so that each product is recorded with its shapes."""

    def means(x: Tensor) -> dense_layer.Means:
        usual = means_for(x)
        return usual._replace(cublas=False) if usual.cublas and _profiler_enabled() else usual

    return means


def _operator(name: str, /, *args: object, **kwargs: object) -> Any:
    """A range that the profiler takes for an operator, with shapes but without reading a value."""
    return _RecordFunctionFast(name, list(map(_recordable, (*args, *kwargs.values()))))


def _recordable(arg: object) -> object:
    if type(arg) is int:
        return arg if arg.bit_length() < 64 else None
    return arg if isinstance(arg, Tensor | bool | float | torch.dtype) else None


def _list_operator(
    op: ListOp,
    group: Group,
    tensors: object,
    scalars: object,
    constants: Constants,
    results: object,
) -> Any:
    """Each list is recorded as one flat tensor, since the profiler drops a real list's dtype."""
    name, unread = LIST_OPERATORS[op]
    passes: Iterable[int] = ()
    if unread is not None:
        if constants.get("ADOPT") is False and group.dtypes[PARAMS + 1]:  # it reads the masters
            unread = [*unread, PARAMS]
        passes = *(i for i in range(len(group.dtypes)) if i not in unread), *op.writes
    size, dtypes = sum(group.sizes.values()), filter(None, map(group.dtypes.__getitem__, passes))
    flat = (torch.empty(size, dtype=dtype, device="meta") for dtype in dtypes)
    return _operator(LIST_OPERATOR + name, *flat)


def _enter_module(module: nn.Module, args: object) -> None:
    if not is_compiling() and _profiler_enabled():
        from_apex = any(kind.__module__.startswith("apex.") for kind in type(module).__mro__)
        scope = _scope("apex." * from_apex + type(module).__name__, module.extra_repr())
        _open.modules.append((module, scope.__enter__()))


def _leave_module(module: nn.Module, args: object, output: object) -> None:
    if not is_compiling() and _open.modules and _open.modules[-1][0] is module:
        _open.modules.pop()[1].__exit__(None, None, None)


def _scope(name: str, settings: str = "") -> record_function:
    return record_function(escaped(f"nn.Module: {name}({settings})"))


def _pushing(push: Function) -> Function:
    def range_push(msg: str) -> Any:
        if not is_compiling():
            _open.ranges.append(record_function(escaped(msg)).__enter__())
        return push(msg) if torch.version.cuda else None

    return range_push


def _popping(pop: Function) -> Function:
    def range_pop() -> Any:
        if not is_compiling() and _open.ranges:
            _open.ranges.pop().__exit__(None, None, None)
        return pop() if torch.version.cuda else None

    return range_pop
