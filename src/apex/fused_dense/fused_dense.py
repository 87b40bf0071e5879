"""A linear layer, and two of them around a GELU.

The modules and functions follow autocast. The autograd Functions ignore it.
"""

from math import sqrt
from typing import Any

import torch
from torch import Tensor, nn

from apexjit.ops import dense


class FusedDenseFunc(dense.Chain):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return dense.forward_and_save(ctx, (input, weight, bias), dense.LINEAR)


class DenseNoBiasFunc(dense.Chain):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        return dense.forward_and_save(ctx, (input, weight, None), dense.LINEAR)


class FusedDenseGeluDenseFunc(dense.Chain):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor
    ) -> Tensor:
        tensors = input, weight1, bias1, weight2, bias2
        return dense.forward_and_save(ctx, tensors, dense.GELU_THEN_LINEAR)


def fused_dense_function(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return dense.chain((input, weight, bias), dense.LINEAR)


def dense_no_bias_function(input: Tensor, weight: Tensor) -> Tensor:
    return dense.chain((input, weight, None), dense.LINEAR)


def fused_dense_gelu_dense_function(
    input: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None
) -> Tensor:
    return dense.chain((input, weight1, bias1, weight2, bias2), dense.GELU_THEN_LINEAR)


def _new_layer(
    inputs: int, outputs: int, bias: bool, **placement: Any
) -> tuple[nn.Parameter, nn.Parameter | None]:
    weight = nn.Parameter(torch.empty(outputs, inputs, **placement))
    return weight, nn.Parameter(torch.empty(outputs, **placement)) if bias else None


def _reset_layer(weight: Tensor, bias: Tensor | None) -> None:
    """Draws what `nn.Linear` would."""
    nn.init.kaiming_uniform_(weight, a=sqrt(5))
    if bias is not None:
        bound = 1 / sqrt(weight.shape[1]) if weight.shape[1] else 0
        nn.init.uniform_(bias, -bound, bound)


class FusedDense(nn.Module):
    """`input @ weight.T + bias`, as `nn.Linear`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        placement = {"device": device, "dtype": dtype}
        self.weight, self.bias = _new_layer(in_features, out_features, bias, **placement)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _reset_layer(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return fused_dense_function(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"


class FusedDenseGeluDense(nn.Module):
    """`gelu(input @ weight1.T + bias1) @ weight2.T + bias2`, with GELU in its tanh form."""

    def __init__(
        self,
        in_features: int,
        intermediate_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.intermediate_features = intermediate_features
        placement = {"device": device, "dtype": dtype}
        self.weight1, self.bias1 = _new_layer(in_features, intermediate_features, bias, **placement)
        self.weight2, self.bias2 = _new_layer(
            intermediate_features, out_features, bias, **placement
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _reset_layer(self.weight1, self.bias1)
        _reset_layer(self.weight2, self.bias2)

    def forward(self, input: Tensor) -> Tensor:
        parameters = self.weight1, self.bias1, self.weight2, self.bias2
        return fused_dense_gelu_dense_function(input, *parameters)

    def extra_repr(self) -> str:
        sizes = f"{self.in_features}, {self.intermediate_features}, {self.out_features}"
        return f"{sizes}, bias={self.bias1 is not None}"
