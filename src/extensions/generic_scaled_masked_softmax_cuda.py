"""Apex's compiled module for the masked softmax of any shape, which here is the only one."""

from scaled_masked_softmax_cuda import backward, forward

__all__ = ["backward", "forward"]
