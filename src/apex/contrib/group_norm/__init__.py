"""Group norm with a fused SiLU."""

from apex.contrib.group_norm.group_norm import (
    GroupNorm,
    cuda_group_norm_nhwc_one_pass,
    cuda_group_norm_nhwc_two_pass,
    cuda_group_norm_v2_nhwc,
)

__all__ = [
    "GroupNorm",
    "cuda_group_norm_nhwc_one_pass",
    "cuda_group_norm_nhwc_two_pass",
    "cuda_group_norm_v2_nhwc",
]
