"""Layer norm and RMS norm, as modules and as functions.

The output has the input's dtype, or the weight's in the mixed forms and in an RMS norm with a
16-bit weight. Under autocast it has the autocast dtype. Statistics are always taken in float32 or
wider.

`memory_efficient` keeps the output for backward in place of the input. The output must then not be
changed in place, and a channel whose weight is zero gets finite but wrong gradients.
"""

import warnings
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from apex.normalization._functions import (
    FusedLayerNormAffineFunction,
    FusedLayerNormAffineMixedDtypesFunction,
    FusedLayerNormFunction,
    FusedRMSNormAffineFunction,
    FusedRMSNormAffineMixedDtypesFunction,
    FusedRMSNormFunction,
)
from apex.normalization._torch_ops import (
    fused_layer_norm_affine_bwd,
    fused_layer_norm_affine_fwd,
    fused_layer_norm_bwd,
    fused_layer_norm_fwd,
    fused_rms_norm_affine_bwd,
    fused_rms_norm_affine_fwd,
    fused_rms_norm_bwd,
    fused_rms_norm_fwd,
)
from apexjit.ops.norm import normalize, output_dtype, twin

__all__ = [
    "FusedLayerNorm",
    "FusedLayerNormAffineFunction",
    "FusedLayerNormAffineMixedDtypesFunction",
    "FusedLayerNormFunction",
    "FusedRMSNorm",
    "FusedRMSNormAffineFunction",
    "FusedRMSNormAffineMixedDtypesFunction",
    "FusedRMSNormFunction",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_layer_norm_affine_bwd",
    "fused_layer_norm_affine_fwd",
    "fused_layer_norm_bwd",
    "fused_layer_norm_fwd",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "fused_rms_norm_affine_bwd",
    "fused_rms_norm_affine_fwd",
    "fused_rms_norm_bwd",
    "fused_rms_norm_fwd",
    "manual_rms_norm",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
]

# torch.fx cannot follow a choice made on sizes and dtypes, so it records the whole call.
torch.fx.wrap("normalize")


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return normalize(input, normalized_shape, weight, bias, eps, lean=memory_efficient)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return normalize(input, normalized_shape, weight, bias, eps, mixed=True, lean=memory_efficient)


def fused_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return normalize(input, normalized_shape, None, None, eps, lean=memory_efficient)


def fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return normalize(input, normalized_shape, weight, None, eps, rms=True, lean=memory_efficient)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    normalized_shape: Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return normalize(
        input, normalized_shape, weight, None, eps, rms=True, mixed=True, lean=memory_efficient
    )


def fused_rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return normalize(input, normalized_shape, None, None, eps, rms=True, lean=memory_efficient)


def manual_rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float
) -> Tensor:
    """RMS norm in torch's own operators."""
    dtype = output_dtype(input, weight, rms=True, mixed=False)
    return twin(input, list(normalized_shape), weight, None, eps, True, dtype)


class _FusedNorm(nn.Module):
    __constants__ = ("_rms", "_mixed", "normalized_shape", "eps")
    _rms = False
    _mixed = False
    memory_efficient = False  # for modules that an older Apex pickled
    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes: Any = (
            (normalized_shape,) if isinstance(normalized_shape, Integral) else normalized_shape
        )
        self.normalized_shape = torch.Size(sizes)
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.memory_efficient = memory_efficient
        for name in ("weight",) if self._rms else ("weight", "bias"):
            values = torch.empty(self.normalized_shape, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if elementwise_affine else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            nn.init.ones_(self.weight)
            if not self._rms:
                nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        rms, shape = self._rms, self.normalized_shape
        if torch.jit.is_scripting():
            dtype = output_dtype(input, self.weight, rms, self._mixed)
            bias = None if self._rms else self.bias
            return twin(input, list(shape), self.weight, bias, self.eps, rms, dtype)
        # `self.weight` gets here too, but by way of a failed lookup that costs 5% of a small call.
        # torch.fx, whose input is a proxy, has to see that lookup.
        own = self._parameters if type(input) is Tensor else {}
        weight = own["weight"] if "weight" in own else self.weight  # noqa: SIM401
        bias = None if rms else own["bias"] if "bias" in own else self.bias  # noqa: SIM401
        return normalize(
            input, shape, weight, bias, self.eps, rms, self._mixed, self.memory_efficient
        )

    def extra_repr(self) -> str:
        affine = self.elementwise_affine
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={affine}"


class FusedLayerNorm(_FusedNorm):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last `normalized_shape`."""


class FusedRMSNorm(_FusedNorm):
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the last `normalized_shape`."""

    _rms = True


class _MixedDtypes(_FusedNorm):
    _mixed = True

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        memory_efficient: bool = False,
        **kwargs: Any,
    ) -> None:
        if "elementwise_affine" in kwargs:
            name = type(self).__name__
            if not kwargs["elementwise_affine"]:
                raise RuntimeError(
                    f"{name} takes its dtype from its weight, so elementwise_affine cannot be "
                    "False. Use FusedLayerNorm or FusedRMSNorm."
                )
            warnings.warn(f"{name} is always affine: drop elementwise_affine.", stacklevel=2)
        placement = {key: kwargs.get(key) for key in ("device", "dtype")}
        super().__init__(normalized_shape, eps, True, memory_efficient, **placement)


class MixedFusedLayerNorm(_MixedDtypes, FusedLayerNorm):
    """`FusedLayerNorm` whose output has the weight's dtype."""


class MixedFusedRMSNorm(_MixedDtypes, FusedRMSNorm):
    """`FusedRMSNorm` whose output has the weight's dtype."""
