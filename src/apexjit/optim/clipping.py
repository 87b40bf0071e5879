"""The norm of a model's gradients, and clipping by it."""

from collections.abc import Iterable, Sequence
from itertools import chain

import torch
from torch import Tensor

from apexjit.ops import lists
from apexjit.ops.lists import Scalar, Tensors
from apexjit.ops.sharing import present_gradients, separate
from apexjit.runtime.operands import share_memory


def total_norm(groups: Sequence[Tensors], factor: Scalar | None = None) -> Tensor:
    """The L2 norm of all these gradients times `factor`. Every global norm is taken here."""
    grads = groups[0] if len(groups) == 1 else list(chain.from_iterable(groups))
    return lists.squared_norms(grads, factor=factor).sum().sqrt_()


def clip_by_total_norm(
    parameters: Iterable[Tensor], max_norm: Scalar, error_if_nonfinite: bool
) -> Tensor:
    params = list(parameters)
    if not (grads := present_gradients(params)):
        return torch.tensor(0.0)
    if any(dtype.is_complex for dtype in grads.layout.dtypes):
        return torch.nn.utils.clip_grad_norm_(params, float(max_norm), 2, error_if_nonfinite)
    if share_memory([grads]):
        separate(params)
        grads = present_gradients(params)
    norm = total_norm([grads])
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"The gradients' total norm is non-finite ({norm.item()}), so they cannot be clipped. "
            "To scale them by it anyway, set `error_if_nonfinite=False`."
        )
    lists.clip(grads, norm, max_norm)
    return norm
