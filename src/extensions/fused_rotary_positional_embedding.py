"""Apex's compiled module for rotary embedding. Nothing here records an autograd graph."""

import torch
from torch import Tensor

from apexjit.ops import rope


@torch.no_grad()
def _run(x: Tensor, rotation: rope.Rotation, transposed: bool) -> Tensor:
    return rope.forward(x, *rotation, transposed)


def _run_2d(x: Tensor, *tables: Tensor, transposed: bool) -> Tensor:
    if x.ndim != 5:
        raise RuntimeError(
            f"The input has shape {list(x.shape)}, not [batch, height, width, heads, channels]."
        )
    pixels = x.flatten(1, 2)
    return _run(pixels, rope.for_images(pixels, x.shape[1], x.shape[2], *tables), transposed)


def forward(x: Tensor, freqs: Tensor, transpose_output: bool, /) -> Tensor:
    return _run(x, rope.for_sequences(x, freqs, None, transpose_output), transposed=False)


def backward(grad: Tensor, freqs: Tensor, transpose_output: bool, /) -> Tensor:
    return _run(grad, rope.for_sequences(grad, freqs, None, transpose_output), transposed=True)


def forward_cached(x: Tensor, cos: Tensor, sin: Tensor, transpose_output: bool, /) -> Tensor:
    return _run(x, rope.for_sequences(x, cos, sin, transpose_output), transposed=False)


def backward_cached(grad: Tensor, cos: Tensor, sin: Tensor, transpose_output: bool, /) -> Tensor:
    return _run(grad, rope.for_sequences(grad, cos, sin, transpose_output), transposed=True)


def forward_thd(x: Tensor, cu_seqlens: Tensor, freqs: Tensor, /) -> Tensor:
    return _run(x, rope.for_packed(x, cu_seqlens, freqs), transposed=False)


def backward_thd(grad: Tensor, cu_seqlens: Tensor, freqs: Tensor, /) -> Tensor:
    return _run(grad, rope.for_packed(grad, cu_seqlens, freqs), transposed=True)


def forward_2d(x: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor, /) -> Tensor:
    return _run_2d(x, cos_h, sin_h, cos_w, sin_w, transposed=False)


def backward_2d(
    grad: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor, /
) -> Tensor:
    return _run_2d(grad, cos_h, sin_h, cos_w, sin_w, transposed=True)
