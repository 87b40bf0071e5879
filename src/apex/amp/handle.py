"""The blocks that a training script enters: `scale_loss` and `disable_casts`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

from torch import Tensor

from apex.amp._amp_state import _amp_state
from apex.amp._stash import stash_of
from apexjit.precision import casts, registry
from apexjit.precision.optimizer import backward_pass


def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: object = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> AbstractContextManager[Tensor]:
    """A block that yields the scaled loss. Call `backward` on it there.

    Afterwards the gradients of `master_params` are true ones, added to those of earlier passes. If
    the new ones overflowed, the next `step` of each optimizer is skipped.

    Args:
        optimizers: The optimizer, or a list of all those whose parameters get gradients.
        loss_id: Which of the `num_losses` scalers to use.
        model: Unused.
        delay_unscale: Leave the gradients scaled, for a later pass to unscale with its own.
        delay_overflow_check: Leave the update of the scale to a later pass.
    """
    if not hasattr(_amp_state, "opt_properties"):
        raise RuntimeError(
            "amp.scale_loss needs an earlier call to amp.initialize(model, optimizer, ...)."
        )
    listed = [optimizers] if hasattr(optimizers, "param_groups") else list(optimizers)
    found = [stash_of(optimizer) for optimizer in listed]
    if not _amp_state.opt_properties.enabled and not any(found):
        return nullcontext(loss)
    if None in found:
        raise RuntimeError(
            f"This {type(listed[found.index(None)]).__name__} was not passed to amp.initialize. "
            "Pass it there, and use the optimizer that amp.initialize returns."
        )
    stashes = [stash for stash in dict.fromkeys(found) if stash]
    scalers = stashes[0].scalers if stashes else _amp_state.loss_scalers
    if not -len(scalers) <= loss_id < len(scalers):
        raise IndexError(
            f"loss_id is {loss_id}, but amp.initialize was given num_losses={len(scalers)}."
        )
    for stash in stashes:
        stash.start()
    return backward_pass(
        loss,
        scalers[loss_id],
        stashes,
        delay_unscale=delay_unscale,
        delay_check=delay_overflow_check,
    )


def disable_casts() -> AbstractContextManager[None]:
    """A block in which O1 casts nothing. It can be nested, and used at any level."""
    return casts.disabled()


class AmpHandle:
    """What `amp.init` returns. The arguments are accepted and unused."""

    def __init__(
        self,
        loss_scale: float | str = "dynamic",
        enable_caching: bool = True,
        verbose: bool = False,
    ) -> None:
        self._is_active = True

    def is_active(self) -> bool:
        return self._is_active

    def _deactivate(self) -> None:
        self._is_active = False
        registry.withdraw_all()
        casts.uninstall()

    def _disable_casts(self) -> AbstractContextManager[None]:
        return disable_casts()

    def scale_loss(self, loss: Tensor, optimizer: object) -> NoReturn:
        raise RuntimeError(
            "A handle cannot scale a loss. Call amp.initialize(model, optimizer) in place of "
            "amp.init(), and then amp.scale_loss(loss, optimizer)."
        )


class NoOpHandle:
    """What `amp.init(enabled=False)` returns."""

    def is_active(self) -> bool:
        return False

    def _deactivate(self) -> None:
        """There is nothing to undo."""

    def _disable_casts(self) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def scale_loss(self, loss: Tensor, optimizer: object) -> Iterator[Tensor]:
        yield loss
