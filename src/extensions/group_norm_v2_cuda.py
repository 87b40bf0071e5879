"""Apex's second compiled module for group norm, which differs only in its arguments."""

from torch import Tensor

import group_norm_cuda


def gn(
    x: Tensor,
    w: Tensor,
    b: Tensor,
    eps: float,
    silu: bool,
    num_groups: int,
    mean_var_out: Tensor | None = None,
    sm_margin: int = 0,
) -> Tensor:
    y, sums = group_norm_cuda.forward(x, num_groups, w, b, eps, 1, silu)
    if mean_var_out is not None:
        mean_var_out.copy_(sums.view(mean_var_out.shape))
    return y


def gn_bwd(
    grad_output: Tensor,
    x: Tensor,
    w: Tensor,
    b: Tensor,
    mean_var: Tensor,
    eps: float,
    silu: bool,
    num_groups: int,
    sm_margin: int = 0,
) -> tuple[Tensor | None, ...]:
    return tuple(group_norm_cuda.backward(grad_output, mean_var, x, num_groups, w, b, eps, 1, silu))
