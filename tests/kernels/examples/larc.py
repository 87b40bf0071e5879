import torch

from apexjit.ops.larc import larc

larc([torch.ones(64)], [torch.ones(64, dtype=torch.bfloat16)], 0.02, 0.1, 1e-8, 0.5)
