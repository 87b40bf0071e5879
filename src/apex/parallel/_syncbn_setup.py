"""Puts `SyncBatchNorm` into a model, and makes the groups that it runs over."""

import warnings
from functools import cache
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from apex.parallel.optimized_sync_batchnorm import SyncBatchNorm

_STATE = "weight", "bias", "running_mean", "running_var", "num_batches_tracked", "training"


def convert_syncbn_model(
    module: nn.Module, process_group: Any = None, channel_last: bool = False
) -> nn.Module:
    """Replace every batch norm by a `SyncBatchNorm` that holds the same parameters and buffers.

    The model changes in place, unless it is itself a batch norm, so use the result.
    """

    @cache  # a layer that is used in two places stays one layer
    def convert(module: nn.Module) -> nn.Module:
        converted = module
        if isinstance(module, _BatchNorm):
            converted = _synchronized(module, process_group, channel_last)
        for name, child in list(module._modules.items()):
            if child is not None:
                converted.add_module(name, convert(child))
        return converted

    return convert(module)


def _synchronized(old: _BatchNorm, process_group: Any, channel_last: bool) -> SyncBatchNorm:
    kind = type(old)
    if isinstance(old, nn.modules.lazy.LazyModuleMixin):
        raise ValueError(f"{kind.__name__} has no size yet. Run the model once, then convert it.")
    ours = isinstance(old, SyncBatchNorm)
    if not ours and kind.forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
        warnings.warn(
            f"{kind.__name__} has a `forward` of its own, which SyncBatchNorm replaces. Anything "
            "that it did besides batch norm, such as an activation, is no longer done.",
            stacklevel=2,
        )
    new = SyncBatchNorm(
        old.num_features,
        old.eps,
        old.momentum,
        old.affine,
        old.track_running_stats,
        process_group,
        channel_last or (ours and bool(old.channel_last)),
        fuse_relu=ours and bool(old.fuse_relu),
    )
    for name in _STATE:
        setattr(new, name, getattr(old, name))
    return new


def create_syncbn_process_group(group_size: int) -> Any:
    """Split the world into runs of `group_size` ranks, and return the caller's. All must call it.

    A size of 0 gives None, which stands for the whole world.
    """
    if group_size == 0:
        return None
    world = dist.get_world_size()
    if group_size < 0 or world % group_size:
        raise ValueError(f"group_size is {group_size}; use a divisor of the world size, {world}.")
    starts = range(0, world, group_size)
    groups = [dist.new_group(list(range(start, start + group_size))) for start in starts]
    return groups[dist.get_rank() // group_size]
