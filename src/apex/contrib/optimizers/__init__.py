"""The optimizers of 2019, whose `step` takes scaled gradients and writes 16-bit copies."""

from apex.contrib.optimizers.fused_adam import FusedAdam
from apex.contrib.optimizers.fused_lamb import FusedLAMB

__all__ = ["FusedAdam", "FusedLAMB"]
