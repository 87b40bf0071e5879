import torch

from apexjit.ops.weight_gradient import accumulate

x = torch.ones(3, 256, dtype=torch.bfloat16)
accumulate(x, x, torch.zeros(256, 256))
