"""Stochastic gradient descent with momentum, over lists of tensors."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from apexjit.ops.lists import Scalar, Tensors, as_scalar
from apexjit.ops.optimizers import updates
from apexjit.ops.optimizers.updates import Decay, Weights
from apexjit.runtime.batches import Batch
from apexjit.runtime.lazy import LazyModule
from apexjit.runtime.walker import ListOp

_kernels = LazyModule("apexjit.kernels.optimizers")


def sgd(
    grads: Tensors,
    weights: Weights,
    buffers: Tensors,
    *,
    lr: Scalar,
    momentum: Scalar,
    dampening: Scalar,
    nesterov: bool,
    decay: Decay,
    first_run: bool = False,
    grad_scale: Scalar | None = None,
    skip: Tensor | None = None,
) -> None:
    """One step. A `first_run` starts the buffers afresh; without momentum they are left alone."""
    extras = nesterov or dampening or first_run or any(decay)
    plain = not extras and grad_scale is None and weights.masters is None
    (_PLAIN_SGD if plain else _SGD)(
        (grads, *weights.lists, buffers if momentum else None),
        as_scalar(lr),
        as_scalar(grad_scale),
        *decay,
        float(momentum),
        1 - float(dampening),
        int(first_run),
        skip=skip,
        ADOPT=weights.adopt,
        NESTEROV=bool(nesterov),
    )


def _twin(
    batch: Batch,
    grads: list[Tensor],
    params: list[Tensor],
    masters: list[Tensor] | None,
    buffers: list[Tensor] | None,
    lr: Scalar,
    grad_scale: Scalar | None,
    l2: float,
    decoupled: float,
    momentum: float,
    gain: float,
    first_run: int,
    ADOPT: bool,
    NESTEROV: bool,
) -> None:
    weights = updates.read_weights(batch, params, masters, ADOPT)
    grads = updates.scaled(grads, grad_scale)
    if updates.torch_fuses(weights):
        updates.shrink_(weights, lr, decoupled)
        torch._fused_sgd_(
            weights, grads, buffers or [], weight_decay=l2, momentum=momentum, lr=float(lr),
            dampening=1 - gain, nesterov=NESTEROV, maximize=False, is_first_step=bool(first_run),
        )  # fmt: skip
        updates.publish(weights, params)
        return
    steps = updates.decayed(grads, weights, l2)
    if buffers is not None:
        if first_run:
            torch._foreach_copy_(buffers, steps)
        else:
            updates.blend_(buffers, steps, momentum, gain)
        steps = list(torch._foreach_add(steps, buffers, alpha=momentum)) if NESTEROV else buffers
    updates.shrink_(weights, lr, decoupled)
    updates.descend_(weights, lr, steps)
    updates.publish(weights, params)


def _plain_twin(batch: Batch, *arguments: Any, **constants: Any) -> None:
    grads, params, _, buffers, lr, _, _, _, momentum, *_ = arguments
    if not params[0].is_cpu or params[0].itemsize > 2:
        _twin(batch, *arguments, **constants)
        return
    # `add` would round its alpha to a 16-bit dtype, whereas `addcmul` keeps its value in float32.
    one = params[0].new_ones(())
    for grad, buffer in zip(grads, buffers, strict=True) if buffers else ():
        torch.addcmul(grad, buffer, one, value=momentum, out=buffer)
    torch._foreach_addcmul_(params, buffers or grads, [one] * len(params), -float(lr))


_SGD = ListOp(lambda: _kernels.sgd, _twin, writes=[1, 2, 3])
_PLAIN_SGD = replace(_SGD, twin=_plain_twin, one_pass=True)
