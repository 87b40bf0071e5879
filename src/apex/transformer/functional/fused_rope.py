"""Rotary position embedding.

A table as wide as the channels that it rotates gives `t * cos + cat(-t2, t1) * sin`, where `t1` and
`t2` are the halves of those channels. Any further channels are copied. Tables get no gradient.
"""

from typing import Any

from torch import Tensor

from apexjit.ops import rope


class FusedRoPEFunc(rope.Rotate):
    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any, t: Tensor, freqs: Tensor, transpose_output_memory: bool = False
    ) -> Tensor:
        rotation = rope.for_sequences(t, freqs, None, transpose_output_memory)
        return rope.forward_and_save(ctx, t, rotation)


class FusedRoPECachedFunc(rope.Rotate):
    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any, t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False
    ) -> Tensor:
        rotation = rope.for_sequences(t, cos_, sin_, transpose_output_memory)
        return rope.forward_and_save(ctx, t, rotation)


class FusedRoPETHDFunc(rope.Rotate):
    @staticmethod
    def forward(ctx: Any, t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:  # type: ignore[override]
        return rope.forward_and_save(ctx, t, rope.for_packed(t, cu_seqlens, freqs))


class FusedRoPE2DFunc(rope.Rotate):
    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        t: Tensor,
        img_h: int,
        img_w: int,
        cos_h: Tensor,
        sin_h: Tensor,
        cos_w: Tensor,
        sin_w: Tensor,
    ) -> Tensor:
        rotation = rope.for_images(t, img_h, img_w, cos_h, sin_h, cos_w, sin_w)
        return rope.forward_and_save(ctx, t, rotation)


def fused_apply_rotary_pos_emb(
    t: Tensor, freqs: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """Rotate `t` [s, b, h, d] by the float32 angles `freqs` [s, 1, 1, d2].

    With `transpose_output_memory` the result has the same shape, but is stored as [b, s, h, d].
    """
    return rope.rotate(t, rope.for_sequences(t, freqs, None, transpose_output_memory))


def fused_apply_rotary_pos_emb_cached(
    t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """As `fused_apply_rotary_pos_emb`, given the angles' cosines and sines."""
    return rope.rotate(t, rope.for_sequences(t, cos_, sin_, transpose_output_memory))


def fused_apply_rotary_pos_emb_thd(t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    """Rotate packed sequences `t` [tokens, h, d] by the angles `freqs` [longest, 1, 1, d2].

    Sequence i is `t[cu_seqlens[i] : cu_seqlens[i + 1]]`. Tokens after the last are copied.
    """
    return rope.rotate(t, rope.for_packed(t, cu_seqlens, freqs))


def fused_apply_rotary_pos_emb_2d(
    t: Tensor, img_h: int, img_w: int, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor
) -> Tensor:
    """Rotate images `t` [b, img_h * img_w, h, d]: half of the channels by row, half by column.

    The tables are [1, at least img_h or img_w, 1, d / 2].
    """
    return rope.rotate(t, rope.for_images(t, img_h, img_w, cos_h, sin_h, cos_w, sin_w))
