import torch

from apexjit.ops.norm import normalize

for width, options in [(768, {}), (1001, {"rms": True, "lean": True}), (5120, {}), (40000, {})]:
    x, weight = (torch.ones(n, width, dtype=torch.bfloat16, requires_grad=True) for n in (2, 1))
    bias = None if options else weight[0]
    normalize(x, (width,), weight[0], bias, 1e-5, **options).sum().backward()
