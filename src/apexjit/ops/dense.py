"""A chain of dense layers, each `activation(x @ weight.T + bias)`. cuBLAS does the products.

`chain` is the differentiable entry point; `forward` and `backward` are the bare passes. All take
the tensors as one sequence: the input, then each layer's weight and its bias or None. At small
batches the host is the limit, so the passes make as few calls to torch as they can.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from apexjit.ops.autocast import autocast, autocast_dtype
from apexjit.ops.gradients import differentiable_backward, eager_apply, needs_graph, one_per_input
from apexjit.ops.tracing import being_transformed
from apexjit.runtime import fallback, kernels_forced, use_kernels
from apexjit.runtime.lazy import LazyModule
from apexjit.runtime.replay import replayed

_kernels = LazyModule("apexjit.kernels.dense")

Activation = Literal["none", "relu", "sigmoid", "gelu"]  # GELU in its tanh form
Activations = Sequence[Activation]
Tensors = Sequence[Any]

LINEAR: Activations = ("none",)
GELU_THEN_LINEAR: Activations = ("gelu", "none")

# A lone linear layer gains only a faster sum for its bias's gradient: 16 us against 28 at this
# size on an H200. Below it, that does not pay for a Python Function.
_NATIVE_LINEAR_OUTPUTS = 2**24

# cuBLAS 13.0 can lose the last rows from a sum over a matrix of more than 2^31 elements.
_MOST_ELEMENTS_TO_SUM = 2**30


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
        x = _activate(F.linear(x, weight, bias), activation)
    return x


def _activate(z: Tensor, activation: Activation) -> Tensor:
    """May overwrite `z`, except for GELU, whose gradient needs it."""
    if activation == "none":
        return z
    if activation == "gelu":
        return F.gelu(z, approximate="tanh")
    if is_compiling():  # torch 2.11 drops the gradient of a Function that ends in place
        return z.relu() if activation == "relu" else z.sigmoid()
    return z.relu_() if activation == "relu" else z.sigmoid_()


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
    saved, activations = ctx.saved_tensors, ctx.activations
    layers = len(activations)
    count = 2 * layers + 1
    tensors, hidden, kept = saved[:count], saved[count:-layers], saved[-layers:]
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


def blocks_of_rows(dy: Tensor, x: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Pairs whose products `dy.T @ x` add up to the whole one, and which cuBLAS gets right."""
    if dy.numel() <= _MOST_ELEMENTS_TO_SUM and x.numel() <= _MOST_ELEMENTS_TO_SUM:
        return [(dy, x)]
    rows = max(1, _MOST_ELEMENTS_TO_SUM // max(dy.shape[1], x.shape[1]))
    return list(zip(dy.split(rows), x.split(rows), strict=True))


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
) -> tuple[Tensor, list[Tensor], list[Any]]:
    """The output, and with `keep` what backward needs: `hidden` and `kept`.

    `hidden` has the outputs of all layers but the last, as matrices. `kept` has, for each layer,
    what its activation's gradient is computed from: GELU's input, the others' output, or None.
    Each layer's product goes into its entry of `buffers`, if it has one.
    """
    x = tensors[0]
    if autocast_dtype(x) is not None:
        with torch.autocast(x.device.type, enabled=False):
            return forward(tensors, activations, keep, buffers)
    check(tensors)
    y, outputs, kept, eager = as_rows(x), [], [], not is_compiling()
    for layer, activation in enumerate(activations):
        weight, bias = tensors[2 * layer + 1].t(), tensors[2 * layer + 2]
        out = buffers[layer] if buffers else None
        # cuBLASLt can activate as it writes, but torch forgets to if there is nothing to multiply.
        epilogue = eager and bias is not None and weight.numel()
        if epilogue and activation == "relu":
            z = y = torch._addmm_activation(bias, y, weight, out=out)
        elif epilogue and activation == "gelu" and not keep and y.is_cuda and y.itemsize == 2:
            z = y = torch._addmm_activation(bias, y, weight, use_gelu=True, out=out)
        elif bias is None:
            y = _activate(z := torch.mm(y, weight, out=out), activation)
        else:
            y = _activate(z := torch.addmm(bias, y, weight, out=out), activation)
        if keep:
            outputs.append(y)
            kept.append(None if activation == "none" else z if activation == "gelu" else y)
    result = shaped_like(y, x)
    if keep and kept[-1] is y:  # so that autograd notices if the caller changes it in place
        kept[-1] = result
    return result, outputs[:-1], kept


def backward(
    grad: Tensor,
    tensors: Tensors,
    hidden: Sequence[Tensor],
    kept: Sequence[Tensor | None],
    activations: Activations,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The gradient of each of `tensors` that is `wanted`, and None for the rest."""
    x = tensors[0]
    if autocast_dtype(x) is not None:
        with torch.autocast(x.device.type, enabled=False):
            return backward(grad, tensors, hidden, kept, activations, wanted)
    gradients: list[Tensor | None] = [None] * len(tensors)
    fused = not is_compiling() and use_kernels(grad) and not being_transformed()
    before_activation = _fused_before_activation if fused else _before_activation
    dy, first, last = as_rows(grad), wanted.index(True), len(activations) - 1
    for layer in range(last, -1, -1):
        at = 2 * layer + 1
        dz, gradients[at + 1] = before_activation(
            dy, kept[layer], activations[layer], wanted[at + 1], layer < last
        )
        if wanted[at]:
            gradients[at] = _weight_gradient(dz, hidden[layer - 1] if layer else as_rows(x))
        if first >= at:
            return gradients
        dy = torch.mm(dz, tensors[at])
    gradients[0] = shaped_like(dy, x)
    return gradients


def _weight_gradient(dz: Tensor, x: Tensor) -> Tensor:
    products = [torch.mm(block.t(), inputs) for block, inputs in blocks_of_rows(dz, x)]
    return products[0] if len(products) == 1 else torch.stack(products).sum(0)


def _before_activation(
    dy: Tensor, kept: Tensor | None, activation: Activation, has_bias: bool, may_overwrite: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the activation's input and, with `has_bias`, of the bias."""
    if kept is not None:
        kept = as_rows(kept)
    if activation == "relu":
        dy = torch.ops.aten.threshold_backward(dy, kept, 0)
    elif activation == "sigmoid":
        dy = torch.ops.aten.sigmoid_backward(dy, kept)
    elif activation == "gelu":
        dy = torch.ops.aten.gelu_backward(dy, kept, approximate="tanh")
    return dy, dy.sum(0) if has_bias else None


@replayed
def _fused_before_activation(
    dy: Tensor, kept: Tensor | None, activation: Activation, has_bias: bool, may_overwrite: bool
) -> tuple[Tensor, Tensor | None]:
    if kept is not None or has_bias:
        dy, kept = dy.contiguous(), None if kept is None else kept.contiguous()
        dz = dy if may_overwrite or kept is None else torch.empty_like(dy)
        dbias = dy.new_empty(dy.shape[1]) if has_bias else None
        with fallback:
            _kernels.backward(dy, kept, dz, dbias, activation)
            return dz, dbias
    return _before_activation(dy, kept, activation, has_bias, may_overwrite)
