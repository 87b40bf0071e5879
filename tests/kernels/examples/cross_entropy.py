import torch

from apexjit.ops.cross_entropy import CrossEntropy

x = torch.ones(2, 50257, dtype=torch.bfloat16, requires_grad=True)
CrossEntropy.apply(x, torch.tensor([1, 2]), 0.1, 0).sum().backward()
