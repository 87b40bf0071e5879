"""Apex's compiled module for group norm. Nothing here records an autograd graph."""

import torch
from torch import Tensor

from apexjit.ops import group_norm


@torch.no_grad()
def forward(
    x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, passes: int, silu: bool, /
) -> list[Tensor]:
    return list(
        group_norm.forward(x, int(groups), weight, bias, float(eps), "silu" if silu else "")
    )


def backward(
    dy: Tensor,
    sums: Tensor,
    x: Tensor,
    groups: int,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    passes: int,
    silu: bool,
    /,
) -> list[Tensor | None]:
    return list(group_norm.backward(dy, x, int(groups), weight, bias, eps, "silu" if silu else ""))
