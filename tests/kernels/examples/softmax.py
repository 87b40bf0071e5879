import torch

from apexjit.ops.softmax import softmax

causal = torch.ones(1, 1, 64, 64, dtype=torch.bfloat16, requires_grad=True)
softmax(causal, None, 0.5, causal=True).sum().backward()
wide = torch.ones(1, 1, 1, 40000, dtype=torch.float16, requires_grad=True)
softmax(wide, wide < 0, 0.5).sum().backward()
