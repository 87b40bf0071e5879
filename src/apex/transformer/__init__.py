"""Fused softmax and rotary embedding. Apex's tensor and pipeline parallelism are not provided."""

from apex.transformer import enums, functional
from apex.transformer.enums import AttnMaskType, AttnType, LayerType

__all__ = ["AttnMaskType", "AttnType", "LayerType", "enums", "functional"]
