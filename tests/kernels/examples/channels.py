import torch

from apexjit.ops.batch_norm import batch_norm
from apexjit.ops.group_norm import group_norm

x = torch.ones(2, 64, 48, 48, dtype=torch.float16, requires_grad=True)
weight, running = torch.ones(64, requires_grad=True), torch.ones(64)
tracking = running, running, 1e-5, True, 0.1
batch_norm(x, x, weight, weight, *tracking, None, 1, "relu").sum().backward()
group_norm(
    x.to(memory_format=torch.channels_last), 32, weight, weight, 1e-5, "silu"
).sum().backward()
