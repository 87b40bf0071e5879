"""Apex's compiled module for the MLP. Nothing here records an autograd graph.

`inputs` is `[x, *weights, *biases]`. `reserved` has room for every layer's output, in order, and
holds all but the last.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from apexjit.ops import dense, mlp


def _output_shapes(tensors: dense.Tensors) -> list[tuple[int, int]]:
    dense.check(tensors)
    return [(prod(tensors[0].shape[:-1]), len(weight)) for weight in tensors[1::2]]


def _split(reserved: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    parts = reserved.split([rows * width for rows, width in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


@torch.no_grad()
def forward(use_bias: int, activation: int, inputs: Sequence[Tensor], /) -> list[Tensor]:
    """Returns `[y, reserved]`."""
    tensors, activations = mlp.as_chain(use_bias, activation, inputs)
    shapes = _output_shapes(tensors)
    reserved = inputs[0].new_empty(sum(map(prod, shapes)))
    *hidden, unused = _split(reserved, shapes)
    unused.zero_()
    return [dense.forward(tensors, activations, keep=False, buffers=[*hidden, None])[0], reserved]


@torch.no_grad()
def backward(
    use_bias: int,
    activation: int,
    grad_o: Tensor,
    fprop_outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    /,
) -> list[Any]:
    """Returns a gradient for each of `inputs`; that of `x` is zero unless `x` requires one."""
    tensors, activations = mlp.as_chain(use_bias, activation, inputs)
    x, (y, reserved), shapes = inputs[0], fprop_outputs, _output_shapes(tensors)
    dense.check_like_output("grad_o", grad_o, x, tensors[-2])
    dense.check_like_output("y", y, x, tensors[-2])
    if reserved.shape != (sum(map(prod, shapes)),) or reserved.dtype != x.dtype:
        raise RuntimeError("Pass the `reserved` that forward returned for these inputs.")
    hidden = _split(reserved, shapes)[:-1]
    kept = [None] * len(hidden) + [y if activation else None]
    wanted = [x.requires_grad] + [True] * (len(tensors) - 1)
    dx, *rest = dense.backward(grad_o, tensors, hidden, kept, activations, wanted)
    return mlp.by_kind(use_bias, [torch.zeros_like(x) if dx is None else dx, *rest])
