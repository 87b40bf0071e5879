"""Apex's compiled module for dense layers. Nothing here records an autograd graph."""

from typing import Any

import torch
from torch import Tensor

from apexjit.ops import dense


@torch.no_grad()
def linear_bias_forward(input: Tensor, weight: Tensor, bias: Tensor, /) -> Tensor:
    return dense.forward((input, weight, bias), dense.LINEAR, keep=False)[0]


@torch.no_grad()
def linear_bias_backward(input: Tensor, weight: Tensor, d_output: Tensor, /) -> list[Any]:
    """Returns the gradients of the input, the weight and the bias."""
    tensors = input, weight, None
    dense.check(tensors)
    dense.check_like_output("d_output", d_output, input, weight)
    return dense.backward(d_output, tensors, [], [None], dense.LINEAR, [True] * 3)


@torch.no_grad()
def linear_gelu_linear_forward(
    input: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor, /
) -> list[Any]:
    """Returns GELU's output, the second layer's output and GELU's input."""
    tensors = input, weight1, bias1, weight2, bias2
    y, (output1,), (gelu_in, _) = dense.forward(tensors, dense.GELU_THEN_LINEAR)
    return [dense.shaped_like(output1, input), y, dense.shaped_like(gelu_in, input)]


@torch.no_grad()
def linear_gelu_linear_backward(
    input: Tensor,
    gelu_in: Tensor,
    output1: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    d_output2: Tensor,
    /,
) -> list[Any]:
    """Returns the gradients of the input, then of each layer's weight and bias."""
    tensors = input, weight1, None, weight2, None
    dense.check(tensors)
    dense.check_like_output("gelu_in", gelu_in, input, weight1)
    dense.check_like_output("output1", output1, input, weight1)
    dense.check_like_output("d_output2", d_output2, input, weight2)
    saved = [dense.as_rows(output1)], [gelu_in, None]
    return dense.backward(d_output2, tensors, *saved, dense.GELU_THEN_LINEAR, [True] * 5)
