"""Data-parallel training over `torch.distributed`: averaged gradients and sharded Adam state.

One rule keeps ranks in step. Every rank reduces every bucket, in one order, once a backward pass,
and sends zeros for a gradient that it lacks. So no collective depends on what a rank computed.
"""
