"""A chain of dense layers, each `activation(x @ weight.T + bias)`. cuBLAS does the products.

`chain` is the differentiable entry point; `forward` and `backward` are the bare passes. All take
the tensors as one sequence: the input, then each layer's weight and its bias or None.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from apexjit.ops import dense_layer
from apexjit.ops.autocast import autocast, autocast_dtype
from apexjit.ops.dense_layer import Activation, Means, activate
from apexjit.ops.gradients import differentiable_backward, eager_apply, needs_graph, one_per_input
from apexjit.ops.tracing import being_transformed
from apexjit.runtime import kernels_forced, use_kernels
from apexjit.runtime.replay import replayed

Activations = Sequence[Activation]
Tensors = Sequence[Any]

LINEAR: Activations = ("none",)
GELU_THEN_LINEAR: Activations = ("gelu", "none")
_KEEP_OUTPUT = ("relu", "sigmoid")  # their gradients follow from their outputs

# A lone linear layer gains only a faster sum for its bias's gradient: 16 us against 28 at this
# size on an H200. Below it, that does not pay for a Python Function.
_NATIVE_LINEAR_OUTPUTS = 2**24

# Below this many elements in all layers the host is the limit, so a whole pass calls cuBLAS
# directly and is replayed. Above it, memory counts for more: a replay frees nothing until its end.
_DIRECT_ACTIVATIONS = 2**26


def chain(tensors: Tensors, activations: Activations) -> Tensor:
    """Apply the layers to the input's last dimension, in the autocast dtype if there is one."""
    x = tensors[0]
    if autocast_dtype(x) is not None:
        tensors = [autocast(tensor) for tensor in tensors]
    # Inductor fuses the twin by itself.
    native = is_compiling() or being_transformed() or not use_kernels(x)
    if native or (activations == LINEAR and _prefers_torch(*tensors)):
        check(tensors)
        return twin(tensors, activations)
    if needs_graph(*tensors):
        return _apply_chain(*tensors, activations)
    return forward(tensors, activations, keep=False)[0]


def _prefers_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    small = bias is None or prod(x.shape[:-1]) * bias.numel() < _NATIVE_LINEAR_OUTPUTS
    return small and not kernels_forced()


def twin(tensors: Tensors, activations: Activations) -> Tensor:
    """The chain in torch's own differentiable operators."""
    x = tensors[0]
    for weight, bias, activation in zip(tensors[1::2], tensors[2::2], activations, strict=True):
        x = activate(F.linear(x, weight, bias), activation)
    return x


class Chain(torch.autograd.Function):
    """Subclasses may take other arguments, if the tensors come first. Ignores autocast."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        return forward_and_save(ctx, args[:-1], args[-1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = (*ctx.needs_input_grad, False)  # a subclass may leave out the last bias
        return one_per_input(ctx, *backward_from_saved(ctx, grad, wanted))


_apply_chain = eager_apply(Chain)


def forward_and_save(ctx: Any, tensors: Tensors, activations: Activations) -> Tensor:
    y, hidden, kept = forward(tensors, activations)
    ctx.activations = activations
    ctx.save_for_backward(*tensors, *hidden, *kept)
    return y


def backward_from_saved(ctx: Any, grad: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    activations = ctx.activations
    tensors, hidden, kept = _unpack(ctx.saved_tensors, len(activations))
    if not torch.is_grad_enabled() or is_compiling():
        return backward(grad, tensors, hidden, kept, activations, wanted)
    if any(want and not needs_graph(tensor) for tensor, want in zip(tensors, wanted, strict=False)):
        raise RuntimeError(
            "Second derivatives cannot pass through tensors that were cast inside a Function, as "
            "`custom_fwd(cast_inputs=...)` does. Cast them before calling `apply`."
        )
    with torch.autocast(grad.device.type, enabled=False):
        return differentiable_backward(lambda *inputs: twin(inputs, activations), tensors, grad)


def check(tensors: Tensors) -> None:
    """Raise unless each layer fits the one before it."""
    x = tensors[0]
    if not x.dim() or not x.is_floating_point():
        raise RuntimeError(
            f"The input must be floating-point and shaped [..., features], but it is {x.dtype} "
            f"and {list(x.shape)}."
        )
    width, dtype = x.shape[-1], x.dtype
    for layer, (weight, bias) in enumerate(zip(tensors[1::2], tensors[2::2], strict=True)):
        shape = weight.shape
        if len(shape) != 2 or shape[1] != width:
            raise RuntimeError(
                f"Layer {layer} is given {width} features, so its weight must have the shape "
                f"[outputs, {width}], but it has {list(shape)}."
            )
        width = shape[0]
        if bias is not None and bias.shape != (width,):
            raise RuntimeError(
                f"Layer {layer} has {width} outputs, but its bias has the shape {list(bias.shape)}."
            )
        if weight.dtype != dtype or (bias is not None and bias.dtype != dtype):
            other = weight.dtype if weight.dtype != dtype else bias.dtype
            raise RuntimeError(
                f"The input is {dtype}, but layer {layer} has a {other} parameter. Convert one "
                "with `.to(dtype)`, or use autocast."
            )


def check_like_output(name: str, tensor: Tensor, x: Tensor, weight: Tensor) -> None:
    """For the compiled modules, whose callers hand back gradients and saved tensors themselves."""
    shape = (*x.shape[:-1], weight.shape[0])
    if tensor.shape != shape or tensor.dtype != x.dtype:
        raise RuntimeError(
            f"{name} must be {x.dtype} with the shape {list(shape)}, but it is {tensor.dtype} with "
            f"{list(tensor.shape)}."
        )


def as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(prod(x.shape[:-1]), x.shape[-1])


def shaped_like(rows: Tensor, x: Tensor) -> Tensor:
    """Undoes `as_rows`. A Function that returned a true view could not be changed in place."""
    return (
        rows if x.dim() == 2 else torch.ops.aten._unsafe_view(rows, (*x.shape[:-1], rows.size(1)))
    )


def forward(
    tensors: Tensors,
    activations: Activations,
    keep: bool = True,
    buffers: Sequence[Tensor | None] | None = None,
) -> tuple[Tensor, Tensors, Tensors]:
    """The output, and with `keep` what backward needs: `hidden` and `kept`.

    `hidden` has the outputs of all layers but the last, as matrices. `kept` has, for each layer,
    what else its activation's gradient needs: GELU's input, the chain's output, or None.
    Each layer's product goes into its entry of `buffers`, if it has one.
    """
    x = tensors[0]
    if autocast_dtype(x) is not None:
        with torch.autocast(x.device.type, enabled=False):
            return forward(tensors, activations, keep, buffers)
    means, layers = dense_layer.means_for(x), len(activations)
    run = _replayed_forward if means.cublas and not buffers else _forward
    results = run(*tensors, tuple(activations), keep, means, buffers)
    y, hidden, kept = shaped_like(results[0], x), results[1:layers], results[layers:]
    if keep and activations[-1] in _KEEP_OUTPUT:
        kept = *kept[:-1], y  # itself, so that autograd notices if the caller changes it in place
    return y, hidden, kept


def _forward(*arguments: Any) -> tuple[Any, ...]:
    *tensors, activations, keep, means, buffers = arguments
    check(tensors)
    y, outputs, kept, means = as_rows(tensors[0]), [], [], _limited(means, tensors)
    for layer, activation in enumerate(activations):
        weight, bias = tensors[2 * layer + 1], tensors[2 * layer + 2]
        out = buffers[layer] if buffers else None
        y, gelu_input = dense_layer.forward(y, weight, bias, activation, keep, means, out)
        if keep:
            outputs.append(y)
            kept.append(gelu_input)
    return y, *outputs[:-1], *kept


def backward(
    grad: Tensor,
    tensors: Tensors,
    hidden: Tensors,
    kept: Tensors,
    activations: Activations,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The gradient of each of `tensors` that is `wanted`, and None for the rest."""
    x = tensors[0]
    if autocast_dtype(x) is not None:
        with torch.autocast(x.device.type, enabled=False):
            return backward(grad, tensors, hidden, kept, activations, wanted)
    means = dense_layer.means_for(grad)
    run, grad = (_replayed_backward, grad.contiguous()) if means.cublas else (_backward, grad)
    dx, *rest = run(grad, *tensors, *hidden, *kept, tuple(activations), tuple(wanted), means)
    return [None if dx is None else shaped_like(dx, x), *rest]


def _backward(grad: Tensor, *arguments: Any) -> tuple[Any, ...]:
    *saved, activations, wanted, means = arguments
    tensors, hidden, kept = _unpack(saved, len(activations))
    gradients: list[Tensor | None] = [None] * len(tensors)
    dy, first, last = as_rows(grad), wanted.index(True), len(activations) - 1
    means = _limited(means, tensors)
    for layer in range(last, -1, -1):
        at, activation = 2 * layer + 1, activations[layer]
        own = hidden[layer] if layer < last and activation in _KEEP_OUTPUT else kept[layer]
        dz, gradients[at + 1] = dense_layer.before_activation(
            dy,
            None if own is None else as_rows(own),
            activation,
            wanted[at + 1],
            layer < last,
            means,
        )
        if wanted[at]:
            x = hidden[layer - 1] if layer else as_rows(tensors[0])
            gradients[at] = dense_layer.weight_gradient(dz, x, means)
        if first >= at:
            return tuple(gradients)
        dy = dense_layer.input_gradient(dz, tensors[at], means)
    return dy, *gradients[1:]


_replayed_forward, _replayed_backward = replayed(_forward), replayed(_backward)


def _limited(means: Means, tensors: Tensors) -> Means:
    if not means.cublas:
        return means
    width = tensors[0].shape[-1] + sum(weight.shape[0] for weight in tensors[1::2])
    return means._replace(cublas=prod(tensors[0].shape[:-1]) * width < _DIRECT_ACTIVATIONS)


def _unpack(saved: Tensors, layers: int) -> tuple[Tensors, Tensors, Tensors]:
    """`tensors`, `hidden` and `kept`, from one sequence."""
    count = 2 * layers + 1
    return saved[:count], saved[count:-layers], saved[-layers:]
