"""What a training loop calls: `scale_loss`, `capture` and `disable_casts`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

from torch import Tensor

from apex.amp._amp_state import _amp_state, stash_of
from apex.amp._stash import AmpOptimizerState
from apexjit.precision import casts, registry
from apexjit.precision.graphs import CapturedStep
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
            Implied under `no_sync()` or `disable_allreduce()`, so that they get reduced too.
        delay_overflow_check: Leave the update of the scale to a later pass.
    """
    stashes = _stashes(optimizers, "scale_loss")
    if stashes is None:
        return nullcontext(loss)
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


def capture(step: Callable[..., Any], optimizers: Any, *, warmup: int = 3) -> Callable[..., Any]:
    """Wrap a function that does one whole training step, so that it runs as a CUDA graph.

    The first `warmup` calls run as usual, and the next is recorded. Later calls copy their tensor
    arguments in and replay it, without running its Python. With a CPU model every call is ordinary.

    Args:
        step: Runs the forward pass, `scale_loss` and `optimizer.step`. It must not wait for the
            GPU, as `.item()` does.
        optimizers: Those that it steps, built with `capturable=True`.
        warmup: How many calls with like arguments come before a recording.
    """
    if warmup < 1:
        raise ValueError(f"warmup must be at least 1, but is {warmup}.")
    stashes = _stashes(optimizers, "capture")
    if not stashes:
        return step
    for stash in stashes:
        if not stash.capturable or any(s.dynamic and not s.is_on_device for s in stash.scalers):
            raise RuntimeError(
                f"A step of this {type(stash.optimizer).__name__} cannot be captured. Give "
                "amp.initialize only optimizers that can skip a step on the device, such as "
                "FusedAdam(..., capturable=True)."
            )
    return CapturedStep(step, stashes, warmup)


def disable_casts() -> AbstractContextManager[None]:
    """A block in which O1 casts nothing. It can be nested, and used at any level."""
    return casts.disabled()


def _stashes(optimizers: Any, caller: str) -> list[AmpOptimizerState] | None:
    """None if amp is disabled."""
    if not hasattr(_amp_state, "opt_properties"):
        raise RuntimeError(
            f"amp.{caller} needs an earlier call to amp.initialize(model, optimizer, ...)."
        )
    several = isinstance(optimizers, Iterable) and not hasattr(optimizers, "param_groups")
    listed = list(optimizers) if several else [optimizers]
    found = [stash_of(optimizer) for optimizer in listed]
    if not _amp_state.opt_properties.enabled and not any(found):
        return None
    if None in found:
        raise RuntimeError(
            f"This {type(listed[found.index(None)]).__name__} was not passed to amp.initialize. "
            "Pass it there, and use the optimizer that amp.initialize returns."
        )
    return [stash for stash in dict.fromkeys(found) if stash]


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
