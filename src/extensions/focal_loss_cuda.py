"""Apex's compiled module for focal loss. Nothing here records an autograd graph."""

import torch
from torch import Tensor

from apexjit.ops import focal_loss


@torch.no_grad()
def forward(
    x: Tensor,
    labels: Tensor,
    positives: Tensor,
    real_classes: int,
    alpha: float,
    gamma: float,
    smoothing: float,
    /,
) -> list[Tensor]:
    """The loss, and its derivative before the division by `positives`."""
    settings = focal_loss.settings(real_classes, alpha, gamma, smoothing)
    results = focal_loss.forward(x, labels, positives, *settings, True)
    return [result for result in results if result is not None]


@torch.no_grad()
def backward(grad: Tensor, derivative: Tensor, positives: Tensor, /) -> Tensor:
    return focal_loss.scale_derivative(grad, derivative, positives)
