"""Fused cross-entropy with label smoothing."""

from typing import Any

from torch import Tensor

from apexjit.ops import cross_entropy


class SoftmaxCrossEntropyLoss(cross_entropy.CrossEntropy):
    """`apply(logits [rows, classes], labels [rows], ...)` gives each row's loss, in float32.

    Rows labelled `padding_idx` have no loss or gradient, so **class 0 is ignored by default**.
    `half_to_float` has no effect, since statistics are always kept in float32.
    """

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        smoothing: float = 0.0,
        padding_idx: int = 0,
        half_to_float: bool = False,
    ) -> Tensor:
        return cross_entropy.forward_and_save(ctx, logits, labels, smoothing, padding_idx)
