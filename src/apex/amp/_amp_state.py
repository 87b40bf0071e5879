"""What amp keeps for the whole process. Scripts read and write it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from weakref import ReferenceType

import torch
from torch import Tensor

from apexjit.precision import casts, registry
from apexjit.precision.distributed import is_distributed

if TYPE_CHECKING:
    from apex.amp._options import Properties
    from apex.amp._stash import AmpOptimizerState
    from apex.amp.handle import AmpHandle
    from apex.amp.scaler import Scalers


class AmpState:
    # Scripts test for these with `hasattr`, so they are absent until `initialize` has run.
    opt_properties: "Properties"
    loss_scalers: "Scalers"
    min_loss_scale: float | None
    max_loss_scale: float
    handle: "AmpHandle"

    def __init__(self) -> None:
        self.hard_override = False
        self.allow_incoming_model_not_fp32 = False
        self.verbosity = 1
        # Those of each call to `initialize`, newest first, for as long as optimizers hold them.
        self.all_scalers: list[ReferenceType[Scalers]] = []
        self.early_checkpoint: dict[str, Any] | None = None  # loaded before `initialize`

    def reset(self) -> None:
        """Forget every call to amp, and leave torch as it was."""
        casts.uninstall()
        registry.clear()
        vars(self).clear()
        AmpState.__init__(self)


_amp_state = AmpState()


def maybe_print(msg: str, rank0: bool = False) -> None:
    """Print unless `verbosity` is 0, and with `rank0` only in the first process."""
    if _amp_state.verbosity > 0 and not (
        rank0 and is_distributed() and torch.distributed.get_rank()
    ):
        print(msg)


def warn_or_err(msg: str) -> None:
    if not _amp_state.hard_override:
        raise RuntimeError(f"{msg} To go on regardless, set amp._amp_state.hard_override = True.")
    print(f"Warning: {msg}")


def stash_of(optimizer: object) -> "AmpOptimizerState | None":
    """That of the optimizer, or of the one that it wraps, as LARC does."""
    while optimizer is not None:
        if stash := getattr(optimizer, "_amp_stash", None):
            return stash
        optimizer = getattr(optimizer, "optim", None) or getattr(optimizer, "optimizer", None)
    return None


def master_params(optimizer: Any) -> Iterator[Tensor]:
    """The parameters that the optimizer updates: clip these, after the `scale_loss` block."""
    if stash := stash_of(optimizer):
        stash.flush_unreduced()
    for group in optimizer.param_groups:
        yield from group["params"]
