"""The cycle of scaled backward passes and steps, around any torch optimizer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from apexjit.precision import casts
from apexjit.precision.gradients import Gradients
from apexjit.precision.masters import MasterWeights
from apexjit.precision.scaling import LossScale, Scale, StepGate


class Pile(NamedTuple):
    """What scaled the gradients that have not been unscaled yet."""

    scaler: LossScale
    scale: Scale


class _OverflowInClosure(Exception):
    """Leaves an optimizer's step before it uses gradients that are not finite."""


class ScaledOptimizer:
    """What mixed precision adds to one optimizer."""

    def __init__(
        self, optimizer: Optimizer, master_weights: bool, originals: Mapping[int, Tensor]
    ) -> None:
        self.optimizer = optimizer
        self.weights = MasterWeights(optimizer, enabled=master_weights, originals=originals)
        self.gradients = Gradients(self.weights)
        self.gate = StepGate()
        self.pile: Pile | None = None
        # FusedSGD can read the model's gradients, still scaled, and spare the masters theirs.
        self._stays_scaled = master_weights and not getattr(
            optimizer, "materialize_master_grads", True
        )
        self._held_scale = 1.0
        self._accumulating = False

    @property
    def skips_on_device(self) -> bool:
        """Whether the optimizer asked to be capturable and takes an overflow flag as a tensor."""
        optimizer: Any = self.optimizer
        capturable = getattr(optimizer, "capturable", False) or all(
            group.get("capturable") for group in optimizer.param_groups
        )
        takes_flag = getattr(optimizer, "_step_supports_amp_scaling", False)
        return bool(capturable and takes_flag) and not self._stays_scaled

    @property
    def unscaled_in_place(self) -> list[Tensor]:
        weights = self.weights
        return weights.halves + weights.direct if self._stays_scaled else weights.direct

    def unscale(self, pile: Pile, except_for: frozenset[Tensor] = frozenset()) -> None:
        self.pile = None
        self.gate.watch(pile.scaler)
        flag = pile.scaler.flag if pile.scaler.dynamic else None
        params = self.unscaled_in_place
        if not self._stays_scaled:
            self.gradients.unscale(params, 1 / pile.scale, flag, except_for=except_for)
            return
        new, held = float(pile.scale), self._held_scale
        kept = min(new, held) if self._accumulating else new
        self.gradients.unscale(
            params, kept / new, flag, earlier_factor=kept / held, to_masters=False
        )
        self._held_scale = self.optimizer.most_recent_scale = kept  # type: ignore[attr-defined]
        self._accumulating = True

    def flush(self) -> None:
        """Unscale gradients that were left scaled for a later pass."""
        if self.pile:
            self.pile.scaler.begin(self.pile.scaler.flag.device)
            self.unscale(self.pile)

    def zero_grad(self, own: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Run in place of the optimizer's `own` method."""
        self.pile, self._accumulating = None, False
        if self.weights.enabled:
            self.weights.refresh()
            self.gradients.zero(bool(args[0] if args else kwargs.get("set_to_none")))
        else:
            self.gradients.forget_earlier()
            own(*args, **kwargs)

    def step(self, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run in place of the optimizer's `own` method."""
        closure = args[0] if args else kwargs.get("closure")
        if callable(closure):
            if self.weights.enabled:
                raise RuntimeError(
                    "A closure cannot be passed to step() with master weights. Run the forward and "
                    "backward passes before step(), or use opt_level='O1'."
                )
            guarded = self._guarded(closure)
            if args:
                args = (guarded, *args[1:])
            else:
                kwargs["closure"] = guarded
        self.weights.refresh()
        self.flush()
        self.weights.adopt()  # before the wait, so that the device has work queued
        self.gate.conclude()
        try:
            if self.gate.closed_by is None:
                return self._update(own, args, kwargs)
        except _OverflowInClosure:
            pass
        finally:
            closed_by = self.gate.closed_by
            self.gate.reopen()
        self._finish_step()
        # A scheduler would otherwise warn that it was stepped before its optimizer.
        self.optimizer._opt_called = True  # type: ignore[attr-defined]
        self.report_skip(closed_by)
        return None

    def report_skip(self, scaler: LossScale | None) -> None:
        """Called when an overflow has cancelled a step."""

    def _update(self, own: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        lent: dict[str, object] = {}
        if self._stays_scaled:
            lent["_grad_sources"] = self.weights.model_groups
            self.optimizer.most_recent_scale = self._held_scale  # type: ignore[attr-defined]
        elif self.gate.found_inf is not None:  # as torch's GradScaler hands it over
            lent.update(found_inf=self.gate.found_inf, grad_scale=None)
        vars(self.optimizer).update(lent)
        try:
            with casts.paused():
                result = own(*args, **kwargs)
        finally:
            for name in lent:
                del vars(self.optimizer)[name]
        self.weights.publish()
        self._finish_step()
        return result

    def _finish_step(self) -> None:
        self.weights.drop_gradients()
        self._accumulating = False
        if self._stays_scaled:
            self.optimizer.most_recent_scale = 1.0  # type: ignore[attr-defined]

    def _guarded(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def guarded() -> Any:
            with casts.resumed():
                loss = closure()
            self.flush()
            self.gate.conclude()
            if self.gate.is_closed():
                raise _OverflowInClosure
            return loss

        return guarded


@contextmanager
def backward_pass(
    loss: Tensor,
    scaler: LossScale,
    optimizers: Sequence[ScaledOptimizer],
    *,
    delay_unscale: bool,
    delay_check: bool,
) -> Iterator[Tensor]:
    """Yield the scaled loss, and afterwards unscale the gradients that it gave."""
    for each in optimizers:
        each.weights.refresh()
    piles = [each.pile for each in optimizers if each.pile]
    has_masters = any(each.weights.enabled for each in optimizers)
    with casts.paused():
        if not (scaler.dynamic or has_masters or piles) and scaler.value == 1:
            yield loss.float()
            return
        current = Pile(scaler, scaler.begin(loss.device))
        # Gradients that are still scaled can only grow at the scale that they have.
        pile = next((pile for pile in piles if pile.scaler is scaler), current)
        starting = [each for each in optimizers if each.pile is not pile]
        for each in starting:
            each.flush()
        for each in starting:
            each.gradients.set_aside(each.unscaled_in_place)
        try:
            yield loss.float() * _beside(loss, pile.scale)
        except BaseException:
            for each in reversed(starting):
                each.gradients.roll_back(each.unscaled_in_place)
            raise
    if delay_unscale:
        for each in optimizers:
            each.pile = pile
        return
    scaler.settle()  # another pass may have run inside this one
    done: frozenset[Tensor] = frozenset()
    for each in optimizers:
        each.unscale(pile, except_for=done)
        if each is not optimizers[-1]:  # optimizers may share parameters
            done = done.union(each.unscaled_in_place)
    if not delay_check:
        scaler.check(loss)


def _beside(loss: Tensor, scale: Scale) -> Scale:
    return scale.to(loss.device) if isinstance(scale, Tensor) else scale
