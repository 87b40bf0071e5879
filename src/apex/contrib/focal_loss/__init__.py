"""Fused sigmoid focal loss. As in Apex, the name `focal_loss` here is the module."""

from apex.contrib.focal_loss import focal_loss

__all__ = ["focal_loss"]
