"""Batch norm with statistics over all ranks of a process group."""

from copy import deepcopy
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.modules.batchnorm import _BatchNorm

from apexjit.ops.batch_norm import batch_norm, peers
from apexjit.ops.dtypes import wide_dtype


class SyncBatchNorm(_BatchNorm):
    """Computes relu(batch_norm(input) + z), where `z` and the ReLU are optional.

    In training, the statistics are those of all ranks' batches joined together. Batches may differ
    in size, or be empty. The gradients of the weight and the bias are left for DDP to average.

    Args:
        process_group: The ranks that share statistics; by default all of them.
        channel_last: The channel is the input's last dimension, as in [N, H, W, C]. An
            [N, C, H, W] tensor in `torch.channels_last` format needs no option.
        fuse_relu: Apply a ReLU to the output.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_group = process_group
        self.channel_last = channel_last
        self.fuse_relu = fuse_relu

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        mean = var = batches = None
        if self.track_running_stats or not self.training:
            mean, var = self.running_mean, self.running_var
        momentum: Tensor | float = float(self.momentum or 0)
        if self.training and self.track_running_stats:
            batches = self.num_batches_tracked
        if batches is not None and self.momentum is None:
            momentum = 1 / (batches + 1).to(wide_dtype(input))
            if batches.is_cpu and not is_compiling():  # elsewhere, reading it would block the host
                momentum = float(momentum)
        output = batch_norm(
            input, z, self.weight, self.bias, mean, var, self.eps, self.training or mean is None,
            momentum, peers(self.process_group) if self.training else None,
            -1 if self.channel_last else 1, "relu" if self.fuse_relu else "",
        )  # fmt: skip
        if batches is not None:
            batches.add_(1)
        return output

    def __deepcopy__(self, memo: dict[int, Any]) -> "SyncBatchNorm":
        memo[id(self.process_group)] = self.process_group  # a connection cannot be copied
        copy = memo[id(self)] = type(self).__new__(type(self))
        copy.__setstate__(deepcopy(self.__dict__, memo))
        return copy
