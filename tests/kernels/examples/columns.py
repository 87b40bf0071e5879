import torch

from apexjit.kernels.columns import sum_columns

sum_columns(torch.ones(2, 3, 48), torch.empty(48), torch.empty(48, dtype=torch.float16))
