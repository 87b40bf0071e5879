"""Batch norm over a process group, with a fused residual and ReLU."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling

from apexjit.ops import channels
from apexjit.ops.channel_norm import Norm, State, forward_and_save, normalize
from apexjit.ops.channels import Activation
from apexjit.ops.dtypes import wide_dtype
from apexjit.ops.tracing import being_transformed
from apexjit.runtime import kernels_forced, use_kernels

# Below these sizes the host is the limit, and torch's native operator costs it less than a Python
# Function and six launches do. Unless channels are last, torch gives each channel one block.
_NATIVE_BYTES = 24 * 2**20
_NATIVE_VALUES_PER_CHANNEL = 2**16
# On float16 images with channels last, cuDNN is nearly as fast as our kernels, so the host decides
# for longer.
_CUDNN_BYTES = 128 * 2**20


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
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError("Pass both running statistics, or neither and use the batch's.")
    if process_group is None and x.dim() > 1:
        if training and x.numel() == x.shape[axis] > 0:
            raise ValueError(
                f"Expected more than 1 value per channel when training, got input size {x.shape}"
            )
        per_channel = weight, bias, running_mean, running_var
        fused = residual is not None or activation != ""
        if ctx is None and _torch_serves(x, axis, fused, momentum, per_channel):
            channels.check(x, axis, *per_channel)
            channels.check_alike("The residual z", residual, x)
            moved = x if axis == 1 else x.movedim(axis, 1)
            cudnn = torch.backends.cudnn.enabled
            y = torch.batch_norm(moved, *per_channel, training, momentum, eps, cudnn)  # type: ignore[arg-type]
            y = y if axis == 1 else y.movedim(1, axis)
            return channels.activate(y if residual is None else y.add_(residual), activation)
    norm = Norm(axis, None, float(eps), activation, not training)
    state = State(running_mean, running_var, momentum, process_group)
    if ctx is None:
        return normalize(x, residual, weight, bias, norm, state)
    return forward_and_save(ctx, x, residual, weight, bias, norm, state)[0]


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
    x: Tensor, axis: int, fused: bool, momentum: object, per_channel: tuple[Tensor | None, ...]
) -> bool:
    if not isinstance(momentum, float) or not x.numel():
        return False
    # Under `torch.compile`, Inductor fuses torch's operator with its neighbours.
    if not (
        is_compiling() or being_transformed() or _torch_is_faster(x, axis, fused)
    ) and use_kernels(x):
        return False
    dtypes = {tensor.dtype for tensor in per_channel if tensor is not None}
    return dtypes <= {x.dtype} or dtypes == {wide_dtype(x)}


def _torch_is_faster(x: Tensor, axis: int, fused: bool) -> bool:
    if kernels_forced():
        return False
    if x.stride(axis) != 1:
        return x.nbytes < _NATIVE_BYTES and x.numel() < _NATIVE_VALUES_PER_CHANNEL * x.shape[axis]
    cudnn = x.dtype is torch.float16 and x.dim() == 4 and not fused
    return x.nbytes < (_CUDNN_BYTES if cudnn and torch.backends.cudnn.enabled else _NATIVE_BYTES)
