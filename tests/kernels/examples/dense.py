import torch

from apexjit.ops import dense

for rows, activations in [(2, ["sigmoid"]), (5000, dense.GELU_THEN_LINEAR)]:
    x, weight = (torch.ones(n, 256, dtype=torch.bfloat16, requires_grad=True) for n in (rows, 256))
    dense.chain([x, *[weight, weight[0]] * len(activations)], activations).sum().backward()
