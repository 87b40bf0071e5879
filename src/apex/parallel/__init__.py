"""Training on many processes, over `torch.distributed`."""

from torch.distributed import ReduceOp

__all__ = ["ReduceOp"]
