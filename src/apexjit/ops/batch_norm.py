"""Batch norm over a process group, with a fused residual and ReLU."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling

from apexjit.ops import channel_norm, channels
from apexjit.ops.channels import Activation, Running
from apexjit.ops.tracing import being_transformed
from apexjit.runtime import kernels_forced, use_kernels

# Below these sizes the host is the limit, and torch's native operator costs it less than a Python
# Function and six launches do. Unless channels are last, torch gives each channel one block.
_NATIVE_BYTES = 24 * 2**20
_NATIVE_VALUES_PER_CHANNEL = 2**16


def batch_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    training: bool,
    momentum: Tensor | float,
    process_group: Any,
    axis: int,
    activation: Activation,
    ctx: Any = None,
) -> Tensor:
    """`process_group` comes from `peers`. A subclass of `ChannelNorm` passes its own `ctx`."""
    per_channel = weight, bias, running_mean, running_var
    channels.check(x, axis, *per_channel)
    channels.check_alike("The residual z", residual, x)
    running = frozen = None
    if running_mean is not None and running_var is not None:
        running = Running(running_mean, running_var, momentum)
    elif running_mean is not None or running_var is not None or not training:
        raise ValueError("Pass both running statistics, or neither and use the batch's.")
    if process_group is None:
        if training and x.numel() == x.shape[axis] > 0:
            raise ValueError(
                f"Expected more than 1 value per channel when training, got input size {x.shape}"
            )
        if ctx is None and _torch_serves(x, axis, momentum, per_channel):
            moved = x if axis == 1 else x.movedim(axis, 1)
            cudnn = torch.backends.cudnn.enabled
            y = torch.batch_norm(moved, *per_channel, training, momentum, eps, cudnn)  # type: ignore[arg-type]
            y = y if axis == 1 else y.movedim(1, axis)
            return channels.activate(y if residual is None else y.add_(residual), activation)
    if running is not None and not training:
        wide = channels.wide_dtype(x)
        frozen = channels.given_statistics(running.mean, (running.var.to(wide) + eps).rsqrt(), wide)
        running = None
    dense, layout = channels.arrange(x, axis)
    settings = channel_norm.Settings(layout, float(eps), activation, running, frozen, process_group)
    if ctx is not None:
        return channel_norm.forward_and_save(ctx, x, dense, residual, weight, bias, settings)[0]
    return channel_norm.normalize(dense, residual, weight, bias, settings)


def peers(process_group: Any) -> Any:
    """The group to share statistics with, or None if this process is alone in it."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    size = dist.get_world_size(process_group)
    if size < 0:
        raise ValueError("This rank is not a member of the layer's `process_group`.")
    if size == 1:
        return None
    return dist.group.WORLD if process_group is None else process_group


def _torch_serves(
    x: Tensor, axis: int, momentum: Tensor | float, per_channel: tuple[Tensor | None, ...]
) -> bool:
    if not isinstance(momentum, float) or not x.numel():
        return False
    faster = (
        is_compiling()  # Inductor fuses it with its neighbours
        or being_transformed()
        or not use_kernels(x)
        or (
            x.nbytes < _NATIVE_BYTES
            and (x.stride(axis) == 1 or x.numel() < _NATIVE_VALUES_PER_CHANNEL * x.shape[axis])
            and not kernels_forced()
        )
    )
    if not faster:
        return False
    dtypes = {tensor.dtype for tensor in per_channel if tensor is not None}
    return dtypes <= {x.dtype} or dtypes == {channels.wide_dtype(x)}
