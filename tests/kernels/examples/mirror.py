import torch

from apexjit.ops.mirror import Mirror

halves = [torch.ones(64, dtype=torch.bfloat16), torch.ones(5, dtype=torch.float16)]
Mirror(halves, [half.float() for half in halves]).publish()
