"""Estimates an operator's FLOPs and the fewest bytes that it must move. Runs no operator."""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple

import torch
from torch.utils import flop_counter

from apexjit.profiling.arguments import TensorSpec

LIST_OPERATOR = "apexjit::multi_tensor_"  # its arguments are the lists read, then those written

Arguments = Sequence[Any]


class Cost(NamedTuple):
    flops: int
    bytes: int
    product_dtype: torch.dtype | None = None  # set if the FLOPs are those of matrix products


Rule = Callable[[Arguments], Cost]


def is_known(name: str) -> bool:
    """Whether `estimate` covers all that this operator does, through other operators too."""
    return _rule(name) is not None


def estimate(name: str, args: Arguments) -> Cost | None:
    try:
        return rule(args) if (rule := _rule(name)) else None
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError):
        return None  # no shapes were recorded, or a nested or quantized tensor has none


def _tensors(args: Arguments) -> list[TensorSpec]:
    """Without the 0-dimensional ones, most of which stand for Python's numbers."""
    return [arg for arg in args if isinstance(arg, TensorSpec) and arg.shape]


def _read(args: Arguments) -> int:
    return sum(tensor.nbytes for tensor in _tensors(args))


def _written(*tensors: TensorSpec) -> int:
    return sum(tensor.numel * tensor.dtype.itemsize for tensor in tensors)


def _schemas(overloads: Sequence[Any], args: Arguments) -> list[Any]:
    """The parameters of each overload that may have run, since the trace does not name it."""
    return [op._schema.arguments for op in overloads if len(op._schema.arguments) == len(args)]


def _product(first: int, args: Arguments) -> Cost:
    a, b = args[first : first + 2]
    flops = prod(a.shape[:-2]) * flop_counter.mm_flop(a.shape[-2:], b.shape[-2:])
    result = TensorSpec((*a.shape[:-1], b.shape[-1]), a.dtype)
    return Cost(flops, _read(args[: first + 2]) + _written(result), a.dtype)


def _convolution(args: Arguments) -> Cost:
    x, weight, _, strides, paddings, dilations, transposed, extras, groups = args[:9]
    shape = [x.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    for axis, (size, width) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        stride, padding, dilation, extra = (
            values[axis % len(values)] for values in (strides, paddings, dilations, extras)
        )
        lost = dilation * (width - 1) - 2 * padding
        last = (size - 1) * stride + lost + extra if transposed else (size - 1 - lost) // stride
        shape.append(last + 1)
    flops = flop_counter.conv_flop_count(x.shape, weight.shape, shape, transposed)
    return Cost(flops, _read(args) + _written(TensorSpec(tuple(shape), x.dtype)), x.dtype)


def _convolution_backward(args: Arguments) -> Cost:
    (grad, x, weight), transposed, wanted = args[:3], args[7], args[10]
    forward = flop_counter.conv_flop_count(x.shape, weight.shape, grad.shape, transposed)
    passes = sum(wanted[:2])  # each reads one of `x` and `weight`, and writes the other's gradient
    return Cost(passes * forward, grad.nbytes + passes * _written(x, weight), x.dtype)


def _attention(overloads: Sequence[Any], backward: bool, args: Arguments) -> Cost:
    query, key, value = inputs = args[backward : backward + 3]
    heads, queries, keys = query.shape[:2], query.shape[2], key.shape[2]
    result = TensorSpec((*heads, queries, value.shape[3]), query.dtype)
    shapes = [(*heads, *tensor.shape[2:]) for tensor in inputs]  # heads may share their keys
    if backward:
        flops, results = flop_counter.sdpa_backward_flop_count(result.shape, *shapes), inputs
    else:
        flops, results = flop_counter.sdpa_flop_count(*shapes), [result]
    names = [parameter.name for parameter in _schemas(overloads, args)[0]]
    if args[names.index("is_causal")] and queries == keys:
        flops //= 2
    return Cost(flops, _read(args) + _written(*results), query.dtype)


def _pointwise(overloads: Sequence[Any], name: str, args: Arguments) -> Cost:
    schemas = _schemas(overloads, args)
    if name.endswith("_"):
        result = args[0]
    elif schemas and all(schema[-1].is_out for schema in schemas):
        *args, result = args
    else:
        inputs = _tensors(args) or [args[0]]
        dimensions = zip_longest(*(reversed(tensor.shape) for tensor in inputs), fillvalue=1)
        widest = max((tensor.dtype for tensor in inputs), key=lambda dtype: dtype.itemsize)
        dtype = torch.bool if name in _PREDICATES else widest
        result = TensorSpec(tuple(min(sizes) and max(sizes) for sizes in dimensions), dtype)
    return Cost(result.numel, _read(args) + _written(result))


def _result_like(position: int, args: Arguments) -> Cost:
    return Cost(args[position].numel, _read(args) + _written(args[position]))


def _reduction(args: Arguments) -> Cost:
    return Cost(args[0].numel, _read(args))


def _norm(dtype_at: int, args: Arguments) -> Cost:
    result = TensorSpec(args[0].shape, _SCALAR_TYPES[args[dtype_at]])
    return Cost(result.numel, _read(args) + _written(result))


def _dropout(args: Arguments) -> Cost:
    x = args[0]
    return Cost(x.numel, x.nbytes + _written(x, TensorSpec(x.shape, torch.bool)))


def _index_select(args: Arguments) -> Cost:
    table, axis, index = args[:3]
    rows = _written(table) // max(table.shape[axis], 1) * index.numel
    return Cost(0, index.nbytes + 2 * rows)


def _activation_backward(args: Arguments) -> Cost:
    _, kept, _, has_bias = args[:4]
    return _result_like(0, args) if kept else _reduction(args) if has_bias else Cost(0, 0)


def _named(namespace: str, names: str, rule: Rule) -> dict[str, Rule]:
    return {f"{namespace}::{name}": rule for name in names.split()}


_TOUCHES_NO_DATA = re.compile(r"aten::((new_)?empty|resize_|as_strided|_unsafe_view)|detach_?$")
_PREDICATES = {"eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isfinite"}
_SCALAR_TYPES = {5: torch.float16, 6: torch.float32, 7: torch.float64, 15: torch.bfloat16}
_RULES: dict[str, Rule] = {
    **_named("aten", "mm bmm _int_mm _scaled_mm", partial(_product, 0)),
    **_named("aten", "addmm addmm_ baddbmm baddbmm_ _addmm_activation", partial(_product, 1)),
    **_named("aten", "convolution _convolution", _convolution),
    **_named(
        "aten",
        """_softmax _softmax_backward_data _log_softmax _log_softmax_backward_data cumsum
        native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward
        native_batch_norm native_batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward
        native_group_norm native_group_norm_backward native_dropout_backward""",
        partial(_result_like, 0),
    ),
    **_named("aten", "sum mean amax amin aminmax argmax any all linalg_vector_norm", _reduction),
    **_named("aten", "fill_ zero_", lambda args: Cost(0, _written(args[0]))),
    "aten::copy_": lambda args: Cost(0, args[1].nbytes + _written(args[0])),
    "aten::convolution_backward": _convolution_backward,
    "aten::index_select": _index_select,
    "aten::native_dropout": _dropout,
    **_named(
        "apexjit",
        """softmax_forward softmax_backward rope focal_loss_backward
        channel_norm_forward channel_norm_backward""",
        partial(_result_like, 0),
    ),
    **_named("apexjit", "cross_entropy_forward focal_loss_forward", _reduction),
    "apexjit::cross_entropy_backward": partial(_result_like, 1),
    "apexjit::norm_forward": partial(_norm, 6),
    "apexjit::norm_backward": partial(_norm, 10),
    "apexjit::activation": partial(_result_like, 0),
    "apexjit::activation_backward": _activation_backward,
    # Of the table, these touch only the rows that are indexed.
    "apexjit::index_mul_forward": lambda args: Cost(args[1].numel, 3 * _written(args[1])),
    "apexjit::index_mul_backward": lambda args: Cost(args[0].numel, 4 * _written(args[0])),
}


@cache
def _rule(name: str) -> Rule | None:
    if name in _RULES:
        return _RULES[name]
    if name.startswith(LIST_OPERATOR):
        return _reduction
    overloads, bare = _overloads(name), name.removeprefix("aten::")
    if bare.startswith("_scaled_dot_product_") and "math" not in bare:
        return partial(_attention, overloads, "backward" in bare)
    # torch does not tag every operator that works in place, nor is a clone arithmetic.
    tagged = (op for op in _overloads(name.removesuffix("_")) if torch.Tag.pointwise in op.tags)
    return partial(_pointwise, overloads, bare) if any(tagged) and bare != "clone" else None


@cache
def only_rearranges(name: str) -> bool:
    """Whether an operator just allocates, makes a view, or calls other operators."""
    is_view = any(op.is_view for op in _overloads(name))
    return is_view or bool(_TOUCHES_NO_DATA.match(name)) or name in _composites()


@cache
def _composites() -> set[str]:
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    composite, native = (
        {name.partition(".")[0] for name in registered(key)}
        for key in ("CompositeImplicitAutograd", "CPU")
    )
    return composite - native


def _overloads(name: str) -> list[Any]:
    namespace, _, bare = name.partition("::")
    known = namespace == "aten" and bare.isascii() and bare.isidentifier()
    packet = getattr(torch.ops.aten, bare, None) if known else None
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    return [getattr(packet, overload) for overload in packet.overloads()]
