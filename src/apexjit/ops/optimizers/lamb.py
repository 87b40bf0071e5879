"""LAMB over lists of tensors: Adam's update, rescaled for each tensor to the size of its weights.

The ratio needs the whole update first, so a step is two passes: `propose`, then `apply`.
"""

from typing import Any

import torch
from torch import Tensor

from apexjit.ops.lists import Scalar, Tensors, as_scalar, sums_of_squares
from apexjit.ops.optimizers import updates
from apexjit.ops.optimizers.adam import advance_moments
from apexjit.ops.optimizers.updates import Decay, Moments, Weights
from apexjit.runtime.batches import Batch
from apexjit.runtime.lazy import LazyModule
from apexjit.runtime.walker import ListOp, PerTensor

_kernels = LazyModule("apexjit.kernels.optimizers")
_PROPOSALS = 5  # among the lists of `propose`


def lamb(
    grads: Tensors,
    weights: Weights,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    *,
    lr: Scalar,
    decay: Decay,
    always_adapt: object,
    found_inf: Tensor | None = None,
    skip: Tensor | None = None,
    **options: Any,
) -> None:
    """One step, with the `options` of `propose`, that leaves the updates in the gradients.

    Tensors without weight decay take Adam's step as it is, unless `always_adapt`. The flag is
    raised, between the two passes, by a norm that is not finite.
    """
    norms = propose(grads, weights, exp_avgs, exp_avg_sqs, grads, decay=decay, skip=skip, **options)
    if found_inf is not None:
        found_inf.masked_fill_(~norms.isfinite().all().to(found_inf.device), 1)
    apply(grads, weights, *norms.unbind(), lr=lr, adaptive=any((always_adapt, *decay)), skip=skip)


def propose(
    grads: Tensors,
    weights: Weights,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    proposals: Tensors,
    *,
    moments: Moments,
    decay: Decay | Tensor,
    grad_norm: Scalar | None,
    max_grad_norm: Scalar | None,
    grad_scale: Scalar | None = None,
    skip: Tensor | None = None,
) -> Tensor:
    """Advance the moments and write the updates. Returns two rows: the weights' norms, and theirs.

    Gradients are clipped if `grad_norm` exceeds a positive `max_grad_norm`. A tensor for `decay`
    holds a decoupled one for each position.
    """
    squares = _PROPOSE(
        (grads, *weights.lists, exp_avgs, exp_avg_sqs, proposals),
        as_scalar(grad_scale),
        *(0.0 if norm is None else as_scalar(norm) for norm in (grad_norm, max_grad_norm)),
        *((0.0, 0.0, PerTensor(decay)) if isinstance(decay, Tensor) else (*decay, None)),
        *moments,
        skip=skip,
        ADOPT=weights.adopt,
    )
    return squares.sqrt_()


def apply(
    proposals: Tensors,
    weights: Weights,
    weight_norms: Tensor,
    update_norms: Tensor,
    *,
    lr: Scalar,
    adaptive: bool,
    skip: Tensor | None = None,
) -> None:
    """Take the step, times the ratio of the norms if `adaptive` and neither is zero."""
    _APPLY(
        (proposals, *weights.lists),
        PerTensor(weight_norms),
        PerTensor(update_norms),
        as_scalar(lr),
        int(adaptive),
        skip=skip,
        ADOPT=weights.adopt,
    )


def _propose_twin(
    batch: Batch,
    grads: list[Tensor],
    params: list[Tensor],
    masters: list[Tensor] | None,
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    proposals: list[Tensor],
    grad_scale: Scalar | None,
    grad_norm: Scalar,
    max_norm: Scalar,
    l2: float,
    decoupled: float,
    decays: Tensor | None,
    *moments: Any,
    ADOPT: bool,
) -> list[Tensor]:
    weights = updates.read_weights(batch, params, masters, ADOPT)
    norm, limit = (grads[0].new_zeros(()) + value for value in (grad_norm, max_norm))
    clip = torch.where((limit > 0) & (norm > limit), limit / norm, 1)
    grads = updates.scaled(grads, clip if grad_scale is None else clip * grad_scale)
    grads = updates.decayed(grads, weights, l2)
    factor, spreads = advance_moments(grads, exp_avgs, exp_avg_sqs, Moments(*moments))
    torch._foreach_zero_(proposals)
    updates.descend_(proposals, -factor, exp_avgs, spreads)
    if decays is not None:
        torch._foreach_addcmul_(proposals, weights, list(decays))
    elif decoupled:
        torch._foreach_add_(proposals, weights, alpha=decoupled)
    stored = [proposal.to(batch.dtypes[_PROPOSALS]).to(proposal.dtype) for proposal in proposals]
    return [sums_of_squares(weights), sums_of_squares(stored)]


def _apply_twin(
    batch: Batch,
    proposals: list[Tensor],
    params: list[Tensor],
    masters: list[Tensor] | None,
    weight_norms: Tensor,
    update_norms: Tensor,
    lr: Scalar,
    adaptive: int,
    ADOPT: bool,
) -> None:
    weights = updates.read_weights(batch, params, masters, ADOPT)
    if adaptive:
        ratios = weight_norms.to(weights[0].dtype) / update_norms
        ratios = ratios.where((weight_norms != 0) & (update_norms != 0), 1)
        torch._foreach_addcmul_(weights, proposals, list(ratios * -lr))
    else:
        updates.descend_(weights, lr, proposals)
    updates.publish(weights, params)


_PROPOSE = ListOp(lambda: _kernels.lamb_propose, _propose_twin, writes=[3, 4, 5], reductions=2)
_APPLY = ListOp(lambda: _kernels.lamb_apply, _apply_twin, writes=[1, 2])
