"""Apex's compiled module behind `FastLayerNorm`. Nothing here records an autograd graph."""

from typing import Any

import torch
from torch import Tensor

from apexjit.ops import norm


@torch.no_grad()
def ln_fwd(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, /) -> list[Any]:
    """Returns the output in `gamma`'s dtype, and each row's mean and inverse standard deviation."""
    return list(norm.forward(x, gamma.shape, gamma, beta, float(epsilon), False, gamma.dtype, True))


@torch.no_grad()
def ln_bwd(
    dz: Tensor,
    x_or_z: Tensor,
    mu_: Tensor | None,
    rsigma: Tensor,
    gamma: Tensor,
    beta_: Tensor | None,
    memory_efficient: bool = False,
    /,
) -> list[Any]:
    """Returns `[dx, dgamma, dbeta]`, then the last two as float32 partial sums of one row each."""
    if memory_efficient and beta_ is None:
        raise RuntimeError("With memory_efficient, pass the beta that forward was given.")
    # The sums come in the parameters' dtype. Only memory_efficient reads the bias's values.
    wide = torch.promote_types(gamma.dtype, torch.float32)
    weight = gamma.to(wide)
    bias = weight if beta_ is None else beta_.to(wide)
    saved = x_or_z, mu_, rsigma, gamma.shape, weight, bias, 0.0, False, bool(memory_efficient)
    gradients: tuple[Any, ...] = norm.backward(dz, *saved, x_or_z.dtype, True)
    dx, *sums = gradients
    return [
        dx,
        *(total.to(gamma.dtype) for total in sums),
        *(total[None].clone() for total in sums),
    ]
