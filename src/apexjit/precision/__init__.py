"""What amp and fp16_utils share: loss scaling, master weights and the policy for casts."""

import torch

HALF_DTYPES = (torch.float16, torch.bfloat16)
