"""The softmax of scaled attention scores [batch, heads, queries, keys], masked or causal."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from apex.transformer.enums import AttnMaskType
from apexjit.ops import softmax
from apexjit.ops.autocast import autocast

MaskFunction = Callable[[Tensor, Tensor], Tensor]


class ScaledSoftmax(softmax.Softmax):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: float) -> Tensor:  # type: ignore[override]
        return softmax.forward_and_save(ctx, inputs, None, scale, False)


class ScaledMaskedSoftmax(softmax.Softmax):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, mask: Tensor, scale: float) -> Tensor:  # type: ignore[override]
        return softmax.forward_and_save(ctx, inputs, mask, scale, False)


class GenericScaledMaskedSoftmax(ScaledMaskedSoftmax):
    pass


class ScaledUpperTriangMaskedSoftmax(softmax.Softmax):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: float) -> Tensor:  # type: ignore[override]
        return softmax.forward_and_save(ctx, inputs, None, scale, True)


def scaled_masked_softmax(inputs: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Where `mask` is true the scaled score becomes -10000. A fully masked row gives zeros."""
    return softmax.softmax(autocast(inputs), mask, scale)


def generic_scaled_masked_softmax(inputs: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """The same as `scaled_masked_softmax`."""
    return scaled_masked_softmax(inputs, mask, scale)


def scaled_upper_triang_masked_softmax(inputs: Tensor, _: object, scale: float) -> Tensor:
    """The causal softmax of square scores. The second argument is ignored."""
    assert inputs.shape[-2] == inputs.shape[-1], (
        f"Causal scores must be square, not {list(inputs.shape)}. Pass a mask to "
        "scaled_masked_softmax instead."
    )
    return softmax.softmax(autocast(inputs), None, scale, causal=True)


class FusedScaleMaskSoftmax(nn.Module):
    """Scale, mask and softmax: fused for the shapes that Apex fuses, else with `mask_func`.

    The two differ in meaning, so the choice is Apex's although the kernels take any shape.

    Args:
        input_in_fp16: whether the scores are float16.
        input_in_bf16: whether they are bfloat16. With neither, nothing is fused.
        attn_mask_type: `AttnMaskType.padding`, or `causal`, whose fused form ignores the mask.
        scaled_masked_softmax_fusion: whether to fuse at all.
        mask_func: applies a mask to the scores in the unfused form.
        softmax_in_fp32: whether the unfused form works in float32. The fused form always does.
        scale: multiplies the scores, unless None.
    """

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        attn_mask_type: AttnMaskType,
        scaled_masked_softmax_fusion: bool,
        mask_func: MaskFunction,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        super().__init__()
        if input_in_fp16 and input_in_bf16:
            raise RuntimeError("input_in_fp16 and input_in_bf16 are both set. Set one at most.")
        if scale is not None and not softmax_in_fp32:
            raise RuntimeError(f"scale={scale} needs softmax_in_fp32=True.")
        if scaled_masked_softmax_fusion and not isinstance(attn_mask_type, AttnMaskType):
            raise ValueError(
                f"attn_mask_type is {attn_mask_type!r}; use padding or causal of "
                "apex.transformer.enums.AttnMaskType."
            )
        self.input_in_fp16 = input_in_fp16
        self.input_in_bf16 = input_in_bf16
        self.input_in_float16 = input_in_fp16 or input_in_bf16
        self.attn_mask_type = attn_mask_type
        self.scaled_masked_softmax_fusion = scaled_masked_softmax_fusion
        self.mask_func = mask_func
        self.softmax_in_fp32 = softmax_in_fp32
        self.scale = scale

    def forward(self, input: Tensor, mask: Tensor | None) -> Tensor:
        assert input.ndim == 4, (
            f"Scores are [batch, heads, queries, keys], not {list(input.shape)}."
        )
        if self.is_kernel_available(mask, *input.shape):
            return self.forward_fused_softmax(input, mask)
        return self.forward_torch_softmax(input, mask)

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        if not (self.scaled_masked_softmax_fusion and self.input_in_float16 and 16 < sk <= 16384):
            return False
        if sq % 4 or sk % 4 or b * np % 4:
            return False
        rows = b * np if self.attn_mask_type == AttnMaskType.causal else sq
        return rows % self.get_batch_per_block(sq, sk, b, np) == 0

    def forward_fused_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        scale = 1.0 if self.scale is None else self.scale
        if self.attn_mask_type != AttnMaskType.causal:
            return scaled_masked_softmax(input, mask, scale)
        if input.shape[-2] != input.shape[-1]:
            return self.forward_torch_softmax(input, mask)
        return scaled_upper_triang_masked_softmax(input, mask, scale)

    def forward_torch_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        widened = self.input_in_float16 and self.softmax_in_fp32
        scores = input.float() if widened else input
        if self.scale is not None:
            scores = scores * self.scale
        if mask is not None:
            scores = self.mask_func(scores, mask)
        if self.attn_mask_type == AttnMaskType.causal:
            scores = softmax.hide_future_(scores.clone())
        probabilities = scores.softmax(-1)
        if widened:
            return probabilities.to(torch.float16 if self.input_in_fp16 else torch.bfloat16)
        return probabilities

    @staticmethod
    def get_batch_per_block(sq: int, sk: int, b: int, np: int) -> int:
        return softmax.apex_rows_per_block(sk)


class GenericFusedScaleMaskSoftmax(FusedScaleMaskSoftmax):
    """The padding form, fused at every shape."""

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        scaled_masked_softmax_fusion: bool,
        mask_func: MaskFunction,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        super().__init__(
            input_in_fp16,
            input_in_bf16,
            AttnMaskType.padding,
            scaled_masked_softmax_fusion,
            mask_func,
            softmax_in_fp32,
            scale,
        )

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        return bool(self.scaled_masked_softmax_fusion and self.input_in_float16)
