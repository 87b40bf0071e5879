"""The bare passes of the norms, which are also the operators `torch.ops.apex.*`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from apexjit.ops import norm

F = TypeVar("F", bound=Callable[..., Any])

_library = torch.library.Library("apex", "FRAGMENT")


def _torch_op(arguments: str, results: int) -> Callable[[F], F]:
    def register(function: F) -> F:
        returned = ", ".join(["Tensor"] * results)
        signature = f"({arguments}, float eps, bool memory_efficient=False) -> ({returned})"
        name = _library.define(function.__name__ + signature)
        _library.impl(name, function, "CompositeImplicitAutograd")
        return function

    return register


def _forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int], *settings: Any
) -> Any:
    eps, rms, lean = settings
    dtype = norm.output_dtype(x, weight, rms, mixed=False)
    return norm.NormWithStatistics.apply(x, weight, bias, shape, eps, rms, dtype, lean)


def _backward(grad: Tensor, kept: Tensor, *saved: Any) -> Any:
    if torch.is_grad_enabled() and grad.requires_grad:
        raise RuntimeError(
            "A norm's bare backward pass cannot be differentiated. Call the module or the "
            "function, and backpropagate with `create_graph=True`."
        )
    with torch.no_grad():
        saved += kept.dtype, True
        return norm.backward(grad, kept, *saved)


@_torch_op("Tensor input, Tensor weight, Tensor bias, SymInt[] normalized_shape", results=3)
def fused_layer_norm_affine_fwd(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Sequence[int],
    eps: float,
    memory_efficient: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's mean and inverse standard deviation."""
    return _forward(input, weight, bias, normalized_shape, eps, False, memory_efficient)


@_torch_op("Tensor input, SymInt[] normalized_shape", results=3)
def fused_layer_norm_fwd(
    input: Tensor, normalized_shape: Sequence[int], eps: float, memory_efficient: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's mean and inverse standard deviation."""
    return _forward(input, None, None, normalized_shape, eps, False, memory_efficient)


@_torch_op("Tensor input, Tensor weight, SymInt[] normalized_shape", results=2)
def fused_rms_norm_affine_fwd(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Sequence[int],
    eps: float,
    memory_efficient: bool = False,
) -> tuple[Tensor, Tensor]:
    """The output, and each row's inverse root mean square."""
    return _forward(input, weight, None, normalized_shape, eps, True, memory_efficient)


@_torch_op("Tensor input, SymInt[] normalized_shape", results=2)
def fused_rms_norm_fwd(
    input: Tensor, normalized_shape: Sequence[int], eps: float, memory_efficient: bool = False
) -> tuple[Tensor, Tensor]:
    """The output, and each row's inverse root mean square."""
    return _forward(input, None, None, normalized_shape, eps, True, memory_efficient)


_SAVED = "Tensor invvar, Tensor input_or_output, SymInt[] normalized_shape"


@_torch_op(f"Tensor grad_output, Tensor? mean, {_SAVED}, Tensor weight, Tensor bias", results=3)
def fused_layer_norm_affine_bwd(
    grad_output: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    input_or_output: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor,
    bias: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, the weight and the bias."""
    saved = input_or_output, mean, invvar, normalized_shape, weight, bias
    return _backward(grad_output, *saved, eps, False, memory_efficient)


@_torch_op(f"Tensor grad_output, Tensor? mean, {_SAVED}", results=1)
def fused_layer_norm_bwd(
    grad_output: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    input_or_output: Tensor,
    normalized_shape: Sequence[int],
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    """The gradient of the input."""
    saved = input_or_output, mean, invvar, normalized_shape, None, None
    return _backward(grad_output, *saved, eps, False, memory_efficient)[0]


@_torch_op(f"Tensor grad_output, {_SAVED}, Tensor weight", results=2)
def fused_rms_norm_affine_bwd(
    grad_output: Tensor,
    invvar: Tensor,
    input_or_output: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> tuple[Tensor, Tensor]:
    """The gradients of the input and the weight."""
    saved = input_or_output, None, invvar, normalized_shape, weight, None
    return _backward(grad_output, *saved, eps, True, memory_efficient)[:2]


@_torch_op(f"Tensor grad_output, {_SAVED}", results=1)
def fused_rms_norm_bwd(
    grad_output: Tensor,
    invvar: Tensor,
    input_or_output: Tensor,
    normalized_shape: Sequence[int],
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    """The gradient of the input."""
    saved = input_or_output, None, invvar, normalized_shape, None, None
    return _backward(grad_output, *saved, eps, True, memory_efficient)[0]
