"""Apex's autograd Functions for the norms. Unlike the modules, they ignore autocast.

Megatron and GPT-NeoX look for `memory_efficient` among the positional names of `forward`.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from apexjit.ops import norm


class FusedLayerNormAffineFunction(norm.Norm):
    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        dtype = norm.output_dtype(input, weight, rms=False, mixed=False)
        settings = normalized_shape, eps, False, dtype, memory_efficient
        return norm.forward_and_save(ctx, input, weight, bias, *settings)[0]


class FusedLayerNormAffineMixedDtypesFunction(norm.Norm):
    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        dtype = norm.output_dtype(input, weight, rms=False, mixed=True)
        settings = normalized_shape, eps, False, dtype, memory_efficient
        return norm.forward_and_save(ctx, input, weight, bias, *settings)[0]


class FusedLayerNormFunction(norm.Norm):
    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        input: Tensor,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        settings = normalized_shape, eps, False, input.dtype, memory_efficient
        return norm.forward_and_save(ctx, input, None, None, *settings)[0]


class FusedRMSNormAffineFunction(norm.Norm):
    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        dtype = norm.output_dtype(input, weight, rms=True, mixed=False)
        settings = normalized_shape, eps, True, dtype, memory_efficient
        return norm.forward_and_save(ctx, input, weight, None, *settings)[0]


class FusedRMSNormAffineMixedDtypesFunction(norm.Norm):
    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        dtype = norm.output_dtype(input, weight, rms=True, mixed=True)
        settings = normalized_shape, eps, True, dtype, memory_efficient
        return norm.forward_and_save(ctx, input, weight, None, *settings)[0]


class FusedRMSNormFunction(norm.Norm):
    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        input: Tensor,
        normalized_shape: Sequence[int],
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        settings = normalized_shape, eps, True, input.dtype, memory_efficient
        return norm.forward_and_save(ctx, input, None, None, *settings)[0]
