"""`SyncBatchNorm` as Apex offers it without its compiled module: no residual and no ReLU."""

from typing import Any

from torch import Tensor

from apex.parallel import optimized_sync_batchnorm


class SyncBatchNorm(optimized_sync_batchnorm.SyncBatchNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, process_group, channel_last
        )

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(input)
