"""Apex's autograd Function for batch norm over a process group."""

from typing import Any

from torch import Tensor

from apexjit.ops.batch_norm import batch_norm, peers
from apexjit.ops.channel_norm import ChannelNorm


class SyncBatchnormFunction(ChannelNorm):
    """`track_running_stats` means: use the batch's statistics, and update the running ones."""

    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        input: Tensor,
        z: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_variance: Tensor | None,
        eps: float,
        track_running_stats: bool = True,
        momentum: float = 1.0,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> Tensor:
        group = peers(process_group) if track_running_stats else None
        return batch_norm(
            input, z, weight, bias, running_mean, running_variance, eps, track_running_stats,
            float(momentum), group, -1 if channel_last else 1, "relu" if fuse_relu else "", ctx,
        )  # fmt: skip
