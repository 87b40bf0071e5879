"""Apex's compiled module behind Megatron's gradient accumulation fusion.

Both functions do `d_weight += d_output.T @ input` in place. Apex has one for each dtype of
`d_weight`; here either takes any.
"""

import torch
from torch import Tensor

from apexjit.ops.weight_gradient import accumulate


@torch.no_grad()
def wgrad_gemm_accum_fp32(input_2d: Tensor, d_output_2d: Tensor, d_weight: Tensor, /) -> None:
    accumulate(input_2d, d_output_2d, d_weight)


wgrad_gemm_accum_fp16 = wgrad_gemm_accum_fp32
