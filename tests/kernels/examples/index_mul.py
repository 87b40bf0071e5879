import torch

from apexjit.ops.index_mul import multiply

for rows in 40, 30000:
    table, factor = (torch.ones(n, 128, dtype=torch.float16, requires_grad=True) for n in (3, rows))
    multiply(table, factor, torch.zeros(rows, dtype=torch.int64)).sum().backward()
