"""Apex's compiled Adam steps for DistributedFusedAdam. `chunk_size` is ignored."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from amp_C import _named
from apexjit.ops.lists import Scalar, Tensors
from apexjit.ops.optimizers import remainders
from apexjit.ops.optimizers.adam import adam
from apexjit.ops.optimizers.updates import Decay, Moments, Step, Weights

_Lists = Sequence[Tensors]

# fmt: off


def _settings(
    grad_scale: Tensor, lr: Scalar, beta1: float, beta2: float, eps: float, step: Step, mode: int,
    bias_correction: int, weight_decay: float,
) -> dict[str, Any]:
    moments = Moments.of(step, (beta1, beta2), eps, bias_correction=bias_correction)
    decay = Decay.of(weight_decay, decoupled=mode)
    return {"lr": lr, "moments": moments, "decay": decay, "grad_scale": grad_scale}


def _adam(tensor_lists: _Lists, skip: Tensor | None, *numbers: Any) -> None:
    params, m, v, grads, copies = _named(tensor_lists, "parameters, m, v, gradients, copies")
    adam(grads, Weights(copies, masters=params), m, v, **_settings(*numbers), skip=skip)


def multi_tensor_fused_adam(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, grad_scale: Tensor, lr: float,
    beta1: float, beta2: float, eps: float, step: int, mode: int, bias_correction: int,
    weight_decay: float,
) -> None:
    numbers = grad_scale, lr, beta1, beta2, eps, step, mode, bias_correction, weight_decay
    _adam(tensor_lists, None, *numbers)


def multi_tensor_fused_adam_capturable(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, grad_scale: Tensor, lr: Tensor,
    beta1: float, beta2: float, eps: float, step: Tensor, mode: int, bias_correction: int,
    weight_decay: float,
) -> None:
    numbers = grad_scale, lr, beta1, beta2, eps, step, mode, bias_correction, weight_decay
    _adam(tensor_lists, noop_flag, *numbers)


def multi_tensor_fused_adam_with_param_remainders(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, grad_scale: Tensor, lr: float,
    beta1: float, beta2: float, eps: float, step: int, mode: int, bias_correction: int,
    weight_decay: float,
) -> None:
    names = "parameters, remainders, m, v, gradients, new parameters"
    params, low_bits, m, v, grads, outputs = _named(tensor_lists, names)
    numbers = grad_scale, lr, beta1, beta2, eps, step, mode, bias_correction, weight_decay
    remainders.adam(grads, params, outputs, m, v, low_bits, **_settings(*numbers))
