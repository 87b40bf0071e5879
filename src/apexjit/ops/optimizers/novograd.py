"""NovoGrad over lists of tensors: Adam with one second moment for each tensor."""

import torch
from torch import Tensor

from apexjit.ops import lists
from apexjit.ops.lists import Scalar, Tensors, as_scalar
from apexjit.ops.optimizers import updates
from apexjit.ops.optimizers.updates import Moments, Step, Weights
from apexjit.runtime.batches import Batch
from apexjit.runtime.lazy import LazyModule
from apexjit.runtime.walker import ListOp, PerTensor

_kernels = LazyModule("apexjit.kernels.optimizers")


def gradient_norms(grads: Tensors, *, max_norm: bool, found_inf: Tensor | None = None) -> Tensor:
    if max_norm:
        return lists.max_norms(grads, found_inf=found_inf)
    return lists.squared_norms(grads, found_inf=found_inf).sqrt_()


def novograd(
    grads: Tensors,
    weights: Weights,
    exp_avgs: Tensors,
    norms: Tensor,
    *,
    lr: Scalar,
    moments: Moments,
    weight_decay: Scalar,
    decay_inside_moment: bool,
    max_norm: bool,
    found_inf: Tensor | None = None,
) -> None:
    """One step. `norms` is a vector of running norms, not squares, and is advanced too."""
    if norms.shape != (len(grads),):
        raise RuntimeError(f"Expected a norm for each of {len(grads)} tensors, not {norms.shape}.")
    step, beta1, gain1, log_beta1, beta2, gain2, log_beta2, eps = moments
    latest = gradient_norms(grads, max_norm=max_norm, found_inf=found_inf).to(norms)
    if max_norm:
        advanced = norms.lerp(latest, gain2)
    else:
        advanced = torch.hypot(norms * beta2**0.5, latest.mul_(gain2**0.5))
    _NOVOGRAD(
        (grads, *weights.lists, exp_avgs),
        *(PerTensor(advanced), as_scalar(lr), float(weight_decay)),
        *(step, beta1, gain1, log_beta1, log_beta2, eps),
        ADOPT=weights.adopt,
        INSIDE=bool(decay_inside_moment),
    )
    norms.copy_(advanced)


def _twin(
    batch: Batch,
    grads: list[Tensor],
    params: list[Tensor],
    masters: list[Tensor] | None,
    exp_avgs: list[Tensor],
    norms: Tensor,
    lr: Scalar,
    decay: float,
    step: Step,
    beta1: float,
    gain1: float,
    log_beta1: float,
    log_beta2: float,
    eps: float,
    ADOPT: bool,
    INSIDE: bool,
) -> None:
    weights, dtype = updates.read_weights(batch, params, masters, ADOPT), grads[0].dtype
    rate = lr / updates.correction(log_beta1, step, dtype)
    spreads = list(norms.to(dtype) / updates.correction(log_beta2, step, dtype) ** 0.5 + eps)
    if INSIDE:
        grads = updates.decayed(list(torch._foreach_div(grads, spreads)), weights, decay)
    else:
        updates.shrink_(weights, lr, decay)
    updates.blend_(exp_avgs, grads, beta1, gain1)
    updates.descend_(weights, rate, exp_avgs, None if INSIDE else spreads)
    updates.publish(weights, params)


_NOVOGRAD = ListOp(lambda: _kernels.novograd, _twin, writes=[1, 2, 3])
