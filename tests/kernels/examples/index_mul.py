import torch

from apexjit.ops.index_mul import multiply

table, factor = (torch.ones(n, 128, dtype=torch.float16, requires_grad=True) for n in (3, 40))
multiply(table, factor, torch.zeros(40, dtype=torch.int64)).sum().backward()
