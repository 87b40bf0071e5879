"""Adam and AdamW over lists of tensors."""

from typing import Any

import torch
from torch import Tensor

from apexjit.ops.lists import Scalar, Tensors, as_scalar
from apexjit.ops.optimizers import rounding, updates
from apexjit.ops.optimizers.updates import Decay, Moments, Weights
from apexjit.runtime.batches import Batch
from apexjit.runtime.lazy import LazyModule
from apexjit.runtime.walker import ListOp, PerTensor

_kernels = LazyModule("apexjit.kernels.optimizers")


def adam(
    grads: Tensors,
    weights: Weights,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    *,
    lr: Scalar,
    moments: Moments,
    decay: Decay,
    grad_scale: Scalar | None = None,
    store_grads: bool = False,
    eps_inside_sqrt: bool = False,
    rounding_keys: Tensor | None = None,
    skip: Tensor | None = None,
) -> None:
    """One step on gradients times `grad_scale`, which `store_grads` also writes back.

    With `rounding_keys`, an integer for each tensor, what is stored in bfloat16 is rounded
    stochastically, except for parameters that have masters.
    """
    _ADAM(
        (grads, *weights.lists, exp_avgs, exp_avg_sqs, grads if store_grads else None),
        as_scalar(lr),
        as_scalar(grad_scale),
        *decay,
        *moments,
        None if rounding_keys is None else PerTensor(rounding_keys),
        skip=skip,
        ADOPT=weights.adopt,
        EPS_INSIDE=bool(eps_inside_sqrt),
    )


def advance_moments(
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    moments: Moments,
    eps_inside_sqrt: bool = False,
) -> tuple[Any, list[Tensor]]:
    """For twins. The update is `factor * exp_avg / spread`; returns the factor and the spreads."""
    updates.blend_(exp_avgs, grads, moments.beta1, moments.gain1)
    updates.scale_(exp_avg_sqs, moments.beta2)
    torch._foreach_addcmul_(exp_avg_sqs, grads, grads, moments.gain2)
    first = updates.correction(moments.log_beta1, moments.step, grads[0].dtype)
    second = updates.correction(moments.log_beta2, moments.step, grads[0].dtype)
    # Correcting eps and the factor, not the variances, saves a pass.
    if eps_inside_sqrt:
        spreads = [(variance + moments.eps * second).sqrt_() for variance in exp_avg_sqs]
    else:
        spreads = list(torch._foreach_sqrt(exp_avg_sqs))
        updates.offset_(spreads, moments.eps * second**0.5)
    return second**0.5 / first, spreads


def _twin(
    batch: Batch,
    grads: list[Tensor],
    params: list[Tensor],
    masters: list[Tensor] | None,
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    scaled_grads: list[Tensor] | None,
    lr: Scalar,
    grad_scale: Scalar | None,
    l2: float,
    decoupled: float,
    *rest: Any,
    ADOPT: bool,
    EPS_INSIDE: bool,
) -> None:
    moments, rounding_keys = Moments(*rest[:-1]), rest[-1]
    weights = updates.read_weights(batch, params, masters, ADOPT)
    grads = updates.scaled(grads, grad_scale)
    if scaled_grads is not None:
        torch._foreach_copy_(scaled_grads, grads)
    grads = updates.decayed(grads, weights, l2)
    if updates.torch_fuses(weights) and moments.as_in_torch and not EPS_INSIDE:
        torch._fused_adamw_(
            weights, grads, exp_avgs, exp_avg_sqs, [], updates.step_counts(weights, moments.step),
            lr=float(lr), beta1=moments.beta1, beta2=moments.beta2, weight_decay=decoupled,
            eps=moments.eps, amsgrad=False, maximize=False,
        )  # fmt: skip
    else:
        factor, spreads = advance_moments(grads, exp_avgs, exp_avg_sqs, moments, EPS_INSIDE)
        updates.shrink_(weights, lr, decoupled)
        updates.descend_(weights, lr * factor, exp_avgs, spreads)
    updates.publish(weights, params)
    if rounding_keys is None:
        return
    _, param_dtype, _, first_dtype, second_dtype, _ = batch.dtypes
    for i, bits in enumerate(
        rounding.random_bits(rounding_keys, moments.step, batch.starts, grads)
    ):
        if first_dtype is torch.bfloat16:
            rounding.round_(exp_avgs[i], bits)
        if second_dtype is torch.bfloat16:
            rounding.round_(exp_avg_sqs[i], bits >> 16)
        if param_dtype is torch.bfloat16 and masters is None:
            rounding.round_(params[i], rounding.scramble(bits))


_ADAM = ListOp(lambda: _kernels.adam, _twin, writes=[1, 2, 3, 4, 5])
