"""Fused sigmoid focal loss, for object detection."""

from typing import Any

from torch import Tensor

from apexjit.ops import focal_loss as ops


class FocalLoss(ops.FocalLoss):
    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        cls_output: Tensor,
        cls_targets_at_level: Tensor,
        num_positives_sum: Tensor,
        num_real_classes: int,
        alpha: float,
        gamma: float,
        label_smoothing: float = 0.0,
    ) -> Tensor:
        settings = ops.settings(num_real_classes, alpha, gamma, label_smoothing)
        return ops.forward_and_save(
            ctx, cls_output, cls_targets_at_level, num_positives_sum, settings
        )


def focal_loss(
    cls_output: Tensor,
    cls_targets_at_level: Tensor,
    num_positive_sum: Tensor,
    num_real_classes: int,
    alpha: float,
    gamma: float,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of logits [..., classes] and labels [...], summed and divided by the positives.

    Label -2 ignores its row, and other negative labels mean background. Classes from
    `num_real_classes` up are padding. The result is a float32 scalar.
    """
    settings = ops.settings(num_real_classes, alpha, gamma, label_smoothing)
    return ops.focal_loss(cls_output, cls_targets_at_level, num_positive_sum, settings)
