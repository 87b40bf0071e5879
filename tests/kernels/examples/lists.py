import torch

from apexjit.ops import lists

tensors = [torch.ones(64, dtype=torch.bfloat16), torch.ones(5)]
flag = torch.zeros(1, dtype=torch.int32)
lists.scale(tensors, tensors, 2, found_inf=flag)
lists.axpby(tensors[:1], tensors[:1], tensors[:1], torch.ones(1), 2, found_inf=flag, check="x")
lists.squared_norms(tensors[:1], factor=2, found_inf=flag, skip=flag)
lists.max_norms(tensors[:1])
lists.clip([torch.zeros(8)], torch.ones(()), 1)
