"""Group norm at the sizes of diffusion models, and batch norm at sizes beside the yardstick's."""

import torch
import torch.nn.functional as F
from torch import nn
from workloads import BF16, FP16, Job, batch_norm, case, forward_backward, randn


def group_norm(peer, n, c, side, silu=True, channels_last=True) -> Job | None:
    if peer == "liger":
        return None
    if peer == "apex":
        from apex.contrib.group_norm import GroupNorm

        layer = GroupNorm(32, c, act="silu" if silu else None)
    else:
        layer = nn.Sequential(nn.GroupNorm(32, c), nn.SiLU()) if silu else nn.GroupNorm(32, c)
    x = randn(n, c, side, side, dtype=BF16)
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    layer.to("cuda", BF16)
    return forward_backward(peer, layer, x.requires_grad_(), layer.parameters(), passes=8)


def batch_norm_add_relu(peer, n, c, side) -> Job | None:
    if peer == "liger":
        return None
    x, z = (
        randn(n, c, side, side, dtype=FP16).contiguous(memory_format=torch.channels_last)
        for _ in range(2)
    )
    if peer == "apex":
        from apex.parallel import SyncBatchNorm

        layer = SyncBatchNorm(c, fuse_relu=True).cuda()
    else:
        layer = nn.BatchNorm2d(c).cuda()

    def fn(x):
        return layer(x, z) if peer == "apex" else F.relu(layer(x) + z)

    leaves = [z.requires_grad_(), *layer.parameters()]
    return forward_backward(peer, fn, x.requires_grad_(), leaves, passes=11)


WORKLOADS = {
    "group-norm/2x1280x8": case(group_norm, 2, 1280, 8),
    "group-norm/2x320x64": case(group_norm, 2, 320, 64),
    "group-norm/32x320x64": case(group_norm, 32, 320, 64),
    "group-norm/64x1280x16": case(group_norm, 64, 1280, 16),
    "group-norm/2x128x512": case(group_norm, 2, 128, 512),
    "group-norm/32x256x100-nchw": case(group_norm, 32, 256, 100, silu=False, channels_last=False),
    "batch-norm/32x512x7": case(batch_norm, 32, 512, 7),
    "batch-norm/512x2048x7": case(batch_norm, 512, 2048, 7),
    "batch-norm/256x96x56-nhwc": case(batch_norm, 256, 96, 56, channels_last=True),
    "batch-norm/128x512x28-add-relu": case(batch_norm_add_relu, 128, 512, 28),
}
