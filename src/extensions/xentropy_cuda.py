"""Apex's compiled module for cross-entropy. Nothing here records an autograd graph.

Callers mask their own padding, so a label that names no class gets zero loss and gradient.
"""

import torch
from torch import Tensor

import apexjit
from apexjit.ops import cross_entropy

__version__ = apexjit.__version__


@torch.no_grad()
def forward(x: Tensor, labels: Tensor, smoothing: float, half_to_float: bool, /) -> list[Tensor]:
    """Each row's loss and log-sum-exp, both in float32 whatever `half_to_float` says."""
    losses, peak, excess = cross_entropy.forward(x, labels, float(smoothing), None)
    return [losses, peak.add_(excess)]


@torch.no_grad()
def backward(
    grad: Tensor, x: Tensor, log_sum_exp: Tensor, labels: Tensor, smoothing: float, /
) -> Tensor:
    return cross_entropy.backward(grad, x, labels, log_sum_exp, None, float(smoothing), None)
