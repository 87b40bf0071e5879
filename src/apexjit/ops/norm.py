"""Layer norm and RMS norm, in every form that Apex offers.

`normalize` is the differentiable entry point. `forward` and `backward` are the bare passes, which
exchange each row's mean (None for RMS norm) and inverse standard deviation.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from apexjit.ops.autocast import autocast_dtype
from apexjit.ops.dtypes import wide_dtype
from apexjit.ops.gradients import (
    GradientHandle,
    differentiable_backward,
    eager_apply,
    needs_graph,
    one_per_input,
)
from apexjit.ops.tracing import being_transformed, operator, under_compile
from apexjit.runtime import fallback, kernels_forced, use_kernels
from apexjit.runtime.backend import has_own_memory
from apexjit.runtime.lazy import LazyModule
from apexjit.runtime.replay import replayed

Results = tuple[Tensor, Tensor | None, Tensor | None]

_kernels = LazyModule("apexjit.kernels.norm")

# Before 2.9, torch's RMS norm is a chain of operators, and before 2.6 it overflows in float16.
_TORCH_FUSES_RMS = torch.__version__ >= "2.9"

# Below these sizes the host is the limit, and torch's native operator costs it less than a Python
# Function and a launch do. Up to there, every microsecond of Python in `normalize` shows.
_NATIVE_ELEMENTS_TRAINING = 2**24
_NATIVE_ELEMENTS_INFERENCE = 2**22
_NATIVE_WIDTH = 256  # torch gives each row a block, so a shorter row takes it no less time
# On a CPU torch's RMS norm is still a chain, which from this size on trains more slowly than ours.
_CHAINED_RMS_ELEMENTS = 2**16

_layer_norm, _rms_norm = torch.layer_norm, torch.rms_norm
_any_autocast = torch._C._is_any_autocast_enabled


def output_dtype(
    x: Tensor, weight: Tensor | None, rms: bool, mixed: bool, autocast: torch.dtype | None = None
) -> torch.dtype:
    """The input's dtype, or the weight's in the mixed forms; autocast overrides all but float64."""
    dtype = x.dtype
    # T5 feeds float32 to an RMS norm with half weights, and its next layer needs half.
    if weight is not None and (mixed or (rms and weight.element_size() == 2)):
        dtype = weight.dtype
    return dtype if autocast is None or dtype == torch.float64 else autocast


def normalize(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool = False,
    mixed: bool = False,
    lean: bool = False,
) -> Tensor:
    """Normalize over the trailing `shape`. With `lean`, backward keeps the output and not `x`."""
    if is_compiling():
        dtype = output_dtype(x, weight, rms, mixed, autocast_dtype(x))
        if (lean or kernels_forced()) and under_compile():
            # torch 2.4 cannot carry a `torch.Size` into backward.
            return Norm.apply(x, weight, bias, tuple(shape), eps, rms, dtype, lean)
        # Inductor fuses the twin with its neighbours, which beats a kernel on its own.
        return twin(x, list(shape), weight, bias, eps, rms, dtype)

    dtype, size = x.dtype, x.numel()
    unchained = rms and x.is_cpu and size >= _CHAINED_RMS_ELEMENTS and has_own_memory(x)
    if 0 < (width := prod(shape)) < _NATIVE_WIDTH:
        size = size // width * _NATIVE_WIDTH
    small = (
        (
            size < _NATIVE_ELEMENTS_INFERENCE
            or (size < _NATIVE_ELEMENTS_TRAINING and needs_graph(x, weight))
        )
        and (weight is None or weight.dtype is dtype)
        and not (lean or unchained or kernels_forced() or (rms and not _TORCH_FUSES_RMS))
    )
    if small and (bias is None or bias.dtype is dtype) and not _any_autocast():
        return _rms_norm(x, shape, weight, eps) if rms else _layer_norm(x, shape, weight, bias, eps)

    dtype = output_dtype(x, weight, rms, mixed, autocast_dtype(x))
    recording = needs_graph(x, weight, bias)
    if small or being_transformed() or not (use_kernels(x) or ((lean or unchained) and recording)):
        return twin(x, list(shape), weight, bias, eps, rms, dtype)
    if recording:
        return _apply_norm(x, weight, bias, shape, eps, rms, dtype, lean)
    return forward(x, shape, weight, bias, eps, rms, dtype, False)[0]


def twin(
    x: Tensor,
    shape: list[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    dtype: torch.dtype,
    fused_rms: bool = _TORCH_FUSES_RMS,  # an argument, since TorchScript reads no globals
) -> Tensor:
    """The norm in torch's own differentiable operators."""
    given = x.dtype
    if (
        (weight is not None and weight.dtype != given)
        or (bias is not None and bias.dtype != given)
        or (rms and not fused_rms)
    ):
        wide = _wide_dtype(x)
        x = x.to(wide)
        weight = None if weight is None else weight.to(wide)
        bias = None if bias is None else bias.to(wide)
    y = (
        torch.rms_norm(x, shape, weight, eps)
        if rms
        else torch.layer_norm(x, shape, weight, bias, eps)
    )
    return y if y.dtype == dtype else y.to(dtype)


def _wide_dtype(x: Tensor) -> torch.dtype:
    if not x.is_floating_point():
        raise RuntimeError(f"A norm needs floating-point input, not {x.dtype}. Use `.float()`.")
    return wide_dtype(x)


class Norm(torch.autograd.Function):
    """Subclasses may take other arguments, if any of `x`, `weight` and `bias` come first."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        shape: Sequence[int],
        eps: float,
        rms: bool,
        dtype: torch.dtype,
        lean: bool,
    ) -> Tensor:
        return forward_and_save(ctx, x, weight, bias, shape, eps, rms, dtype, lean)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        kept, mean, invvar, weight, bias, handle = ctx.saved_tensors
        shape, eps, rms, x_dtype, lean = ctx.settings
        if not torch.is_grad_enabled() or is_compiling():
            trainable = True in ctx.needs_input_grad[1:]
            gradients = backward(
                grad, kept, mean, invvar, shape, weight, bias, eps, rms, lean, x_dtype, trainable
            )
            return one_per_input(ctx, *gradients)
        x = kept
        if lean:  # a norm ignores its input's mean, so the input up to that will do
            with torch.no_grad():
                x = _recover(kept, weight, bias, eps, shape) / _per_row(invvar, kept, shape)
            x = x if handle is None else x + handle

        def run(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            return twin(x, shape, weight, bias, eps, rms, grad.dtype)

        return one_per_input(ctx, *differentiable_backward(run, (x, weight, bias), grad))


_apply_norm = eager_apply(Norm)


class NormWithStatistics(Norm):
    """Returns the output, which alone is differentiable, and the statistics that exist."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        y, *statistics = (out for out in forward_and_save(ctx, *args) if out is not None)
        ctx.mark_non_differentiable(*statistics)
        return y, *statistics


def forward_and_save(
    ctx: Any,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[int],
    eps: float,
    rms: bool,
    dtype: torch.dtype,
    lean: bool,
) -> Results:
    y, mean, invvar = forward(x, shape, weight, bias, eps, rms, dtype, True)
    ctx.settings = shape, eps, rms, x.dtype, lean
    handle = None
    if lean and x.requires_grad and not is_compiling():  # for second derivatives
        with torch.enable_grad():
            handle = GradientHandle.apply(x)
    ctx.save_for_backward(y if lean else x, None if lean else mean, invvar, weight, bias, handle)
    return y, mean, invvar


def _rows_and_width(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None
) -> tuple[int, int]:
    shape, sizes = tuple(shape), x.shape
    if not shape or sizes[-len(shape) :] != shape:
        raise RuntimeError(
            f"normalized_shape is {list(shape)}, so the input's last dimensions must have those "
            f"sizes, but its shape is {list(sizes)}."
        )
    for parameter in weight, bias:
        if parameter is not None and parameter.shape != shape:
            raise RuntimeError(
                f"The weight and bias must have the shape normalized_shape={list(shape)}, but one "
                f"has {list(parameter.shape)}."
            )
    return prod(sizes[: -len(shape)]), prod(shape)


def _empty_forward(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    dtype: torch.dtype,
    statistics: bool,
) -> Results:
    rows, _ = _rows_and_width(x, shape, weight, bias)
    wide = _wide_dtype(x)
    return (
        torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format),
        x.new_empty(rows, dtype=wide) if statistics and not rms else None,
        x.new_empty(rows, dtype=wide) if statistics else None,
    )


@replayed
def _launch_forward(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, *settings: Any
) -> Results:
    results = _empty_forward(x, shape, weight, bias, *settings)
    _kernels.forward(*map(_contiguous, (x, weight, bias)), *results, prod(shape), *settings[:2])
    return results


@operator(
    "norm_forward(Tensor x, SymInt[] shape, Tensor? weight, Tensor? bias, float eps, bool rms,"
    " ScalarType dtype, bool statistics) -> (Tensor, Tensor, Tensor)",
    fake=_empty_forward,
)
def forward(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    dtype: torch.dtype,
    statistics: bool,
) -> Results:
    """The output, and with `statistics` each row's mean and inverse standard deviation."""
    if use_kernels(x) and x.numel():
        with fallback:
            return _launch_forward(
                x, tuple(shape), weight, bias, float(eps), rms, dtype, statistics
            )
    rows, _ = _rows_and_width(x, shape, weight, bias)
    weight, bias = _widened(wide := _wide_dtype(x), weight, bias)
    # Given wider parameters, a CPU's layer norm reads a narrow input and gives wide statistics.
    as_it_is = x.is_cpu and x.dtype is dtype and weight is not None and not rms
    x = (x if as_it_is else x.to(wide)).contiguous()
    if rms:
        invvar = x.square().mean(list(range(-len(shape), 0)), keepdim=True).add_(eps).rsqrt_()
        y, mean = x * invvar if weight is None else (x * invvar).mul_(weight), None
    else:
        y, mean, invvar = torch.native_layer_norm(x, shape, weight, bias, eps)
    if not statistics:
        return y.to(dtype), None, None
    return y.to(dtype), None if mean is None else mean.view(rows), invvar.view(rows)


def _check_saved(
    grad: Tensor, kept: Tensor, statistics: Sequence[Tensor | None], *parameters: Any
) -> None:
    rows, _ = _rows_and_width(kept, *parameters)
    if grad.shape != kept.shape:
        raise RuntimeError(f"The gradient has shape {list(grad.shape)}, not {list(kept.shape)}.")
    if any(statistic is None or statistic.numel() != rows for statistic in statistics):
        raise RuntimeError(f"Pass the mean and invvar that forward gave for these {rows} rows.")


def _empty_backward(
    grad: Tensor,
    kept: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    lean: bool,
    dtype: torch.dtype,
    trainable: bool,
) -> Results:
    _check_saved(grad, kept, [invvar] if rms or lean else [invvar, mean], shape, weight, bias)
    return (
        torch.empty_like(kept, dtype=dtype, memory_format=torch.contiguous_format),
        weight.new_empty(shape) if trainable and weight is not None else None,
        bias.new_empty(shape) if trainable and bias is not None else None,
    )


@replayed
def _launch_backward(*args: Any) -> Results:
    gradients = _empty_backward(*args)
    grad, kept, mean, invvar, shape, weight, bias, eps, rms, lean, *_ = args
    inputs = map(_contiguous, (grad, kept, mean, invvar, weight, bias))
    _kernels.backward(*inputs, *gradients, prod(shape), _smallest_gain(eps), rms, lean)
    return gradients


@operator(
    "norm_backward(Tensor grad, Tensor kept, Tensor? mean, Tensor invvar, SymInt[] shape,"
    " Tensor? weight, Tensor? bias, float eps, bool rms, bool lean, ScalarType dtype,"
    " bool trainable) -> (Tensor, Tensor, Tensor)",
    fake=_empty_backward,
)
def backward(
    grad: Tensor,
    kept: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    lean: bool,
    dtype: torch.dtype,
    trainable: bool,
) -> Results:
    """The input's gradient in `dtype`, and if `trainable` those of the weight and the bias.

    `kept` is the forward pass's input, or with `lean` its output.
    """
    mean = None if rms or lean else mean
    if use_kernels(kept) and dtype is not torch.float64 and kept.numel():
        with fallback:
            return _launch_backward(
                grad, kept, mean, invvar, tuple(shape), weight, bias,
                float(eps), rms, lean, dtype, trainable,
            )  # fmt: skip

    _check_saved(grad, kept, [invvar] if rms or lean else [invvar, mean], shape, weight, bias)
    wide = torch.promote_types(dtype, _wide_dtype(kept))
    grad, x, mean, invvar, gain, shift = _widened(wide, grad, kept, mean, invvar, weight, bias)
    scale = _per_row(invvar, x, shape)
    if lean:
        x = _recover(x, gain, shift, eps, shape) / scale
    # torch's layer norm backward serves for all, given zero means where there are none.
    wanted = [True, trainable and weight is not None, trainable and bias is not None]
    centre = torch.zeros_like(scale) if mean is None else mean.view_as(scale)
    dx, dweight, dbias = torch.ops.aten.native_layer_norm_backward(
        grad, x, shape, centre, scale, gain, shift, wanted
    )
    if rms:  # put back the term that comes from subtracting the mean
        weighted = grad if gain is None else grad * gain
        dx += weighted.mean(list(range(-len(shape), 0)), keepdim=True) * scale
    return (
        dx.to(dtype),
        dweight.to(weight.dtype) if trainable and weight is not None else None,
        dbias.to(bias.dtype) if trainable and bias is not None else None,
    )


def _smallest_gain(eps: float) -> float:
    return max(eps, 1e-12)


def _recover(
    y: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, shape: Sequence[int]
) -> Tensor:
    """The normalized input, from the output. Where a weight is zero it is lost, but finite."""
    y, weight, bias = _widened(_wide_dtype(y), y, weight, bias)
    if bias is not None:
        y = y - bias
    if weight is None:
        return y
    magnitude, bound = weight.abs().clamp(min=_smallest_gain(eps)), prod(shape) ** 0.5
    return (y / torch.where(weight < 0, -magnitude, magnitude)).clamp(-bound, bound)


def _per_row(statistic: Tensor, x: Tensor, shape: Sequence[int]) -> Tensor:
    return statistic.view(x.shape[: -len(shape)] + (1,) * len(shape))


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _widened(dtype: torch.dtype, *tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.to(dtype).contiguous() for tensor in tensors]
