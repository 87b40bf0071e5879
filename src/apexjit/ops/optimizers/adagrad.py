"""Adagrad over lists of tensors."""

import torch
from torch import Tensor

from apexjit.ops.lists import Scalar, Tensors, as_scalar
from apexjit.ops.optimizers import updates
from apexjit.ops.optimizers.updates import Decay, Weights
from apexjit.runtime.batches import Batch
from apexjit.runtime.lazy import LazyModule
from apexjit.runtime.walker import ListOp

_kernels = LazyModule("apexjit.kernels.optimizers")


def adagrad(
    grads: Tensors, weights: Weights, sums: Tensors, *, lr: Scalar, eps: Scalar, decay: Decay
) -> None:
    _ADAGRAD((grads, *weights.lists, sums), as_scalar(lr), *decay, float(eps), ADOPT=weights.adopt)


def _twin(
    batch: Batch,
    grads: list[Tensor],
    params: list[Tensor],
    masters: list[Tensor] | None,
    sums: list[Tensor],
    lr: Scalar,
    l2: float,
    decoupled: float,
    eps: float,
    ADOPT: bool,
) -> None:
    weights = updates.read_weights(batch, params, masters, ADOPT)
    updates.shrink_(weights, lr, decoupled)
    if updates.torch_fuses(weights):
        torch._fused_adagrad_(
            weights, grads, sums, updates.step_counts(weights, 1), lr=float(lr), lr_decay=0.0,
            weight_decay=l2, eps=eps, maximize=False,
        )  # fmt: skip
    else:
        grads = updates.decayed(grads, weights, l2)
        torch._foreach_addcmul_(sums, grads, grads)
        spreads = list(torch._foreach_sqrt(sums))
        updates.offset_(spreads, eps)
        updates.descend_(weights, lr, grads, spreads)
    updates.publish(weights, params)


_ADAGRAD = ListOp(lambda: _kernels.adagrad, _twin, writes=[1, 2, 3])
