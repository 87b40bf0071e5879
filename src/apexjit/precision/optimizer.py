"""The cycle of scaled backward passes and steps, around any torch optimizer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from apexjit.ops.sharing import separate
from apexjit.precision import casts
from apexjit.precision.distributed import reduction_is_postponed
from apexjit.precision.gradients import (
    Gradients,
    is_marked,
    largest_magnitudes,
    mark_as_computed,
    zero,
)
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
        # DistributedFusedAdam has masters of its own, and takes the gradients out of `.grad`.
        self._rescale = getattr(optimizer, "_rescale_gradients", None)
        master_weights = master_weights and not self._rescale
        self.weights = MasterWeights(optimizer, enabled=master_weights, originals=originals)
        self.gradients = Gradients(self.weights)
        self.gate = StepGate()
        self.pile: Pile | None = None
        self.open: Pile | None = None  # set within a `backward_pass` block
        self.unreduced_loss: Tensor | None = None  # set if it was `no_sync` that left the pile
        # FusedSGD can read the model's gradients, still scaled, and spare the masters theirs.
        self._stays_scaled = master_weights and not getattr(
            optimizer, "materialize_master_grads", True
        )
        self._held_scale = 1.0
        self._accumulating = False
        # That of the first gradient in the model, if the latest pass since a step left any.
        self._left_version: int | None = None

    @property
    def capturable(self) -> bool:
        groups = self.optimizer.param_groups
        return getattr(self.optimizer, "capturable", all(g.get("capturable") for g in groups))

    @property
    def skips_on_device(self) -> bool:
        """Whether the optimizer asked to be capturable and takes an overflow flag as a tensor."""
        takes_flag = getattr(self.optimizer, "_step_supports_amp_scaling", False)
        return self.capturable and takes_flag and not (self._stays_scaled or self._rescale)

    @property
    def unscaled_in_place(self) -> list[Tensor]:
        weights = self.weights
        if self._rescale:
            return []
        return weights.halves + weights.direct if self._stays_scaled else weights.direct

    def begin_pass(self) -> None:
        """Follow a `model.zero_grad()`, which cannot reach masters or what was set aside."""
        self.weights.refresh()
        if self._left_version is not None and self._were_gradients_cleared():
            self._forget_passes()
        self._left_version = None

    def end_pass(self) -> None:
        first = next(self._model_gradients(), None)
        self.open, self._left_version = None, None if first is None else first._version
        if first is not None and any(master.grad is not None for master in self.weights.masters):
            mark_as_computed(first)  # mistaking it for zeroed would lose the earlier passes

    def make_way(self, pile: Pile) -> None:
        """Keep the gradients so far from mixing with ones of another scale."""
        if self._rescale:
            self._rescale(float(pile.scale))
        self.gradients.set_aside(self.unscaled_in_place)

    def unscale(self, pile: Pile, except_for: frozenset[Tensor] = frozenset()) -> None:
        self.pile = None
        self.gate.watch(pile.scaler)
        flag = pile.scaler.flag if pile.scaler.dynamic else None
        if self._rescale:
            self._rescale(1.0, flag)
            return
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

    def flush_unreduced(self) -> None:
        """For a script that wants the gradients of a `no_sync` pass as they are."""
        if self.pile and self.unreduced_loss is not None:
            scaler, loss = self.pile.scaler, self.unreduced_loss
            self.flush()
            scaler.check(loss)

    def addresses(self) -> object:
        """Changes if a step would touch other memory than before."""
        self.weights.refresh()
        params = self.weights.halves + self.weights.masters + self.weights.direct
        return (
            id(self.optimizer.state),
            id(self.weights.mirrors),
            list(map(Tensor.data_ptr, params)),
        )

    def memory(self) -> object:
        """Keeps alive what a step has just touched."""
        return self.optimizer.state, self.weights.mirrors, self.gradients.buffers

    def zero_grad(self, own: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Run in place of the optimizer's `own` method."""
        self._forget_passes()
        if self.weights.enabled:
            self.weights.refresh()
            for params in self.weights.halves, self.weights.direct:
                zero(params, bool(args[0] if args else kwargs.get("set_to_none")))
        else:
            own(*args, **kwargs)

    def step(self, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run in place of the optimizer's `own` method."""
        if self.open:
            raise RuntimeError(
                "step() was called inside the scale_loss block, where the gradients are still "
                "scaled. Move it, and any clipping, to after the block."
            )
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
        self.flush_unreduced()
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

    def _model_gradients(self) -> Iterator[Tensor]:
        params = chain(self.weights.halves, self.weights.direct)
        return (grad for param in params if (grad := param.grad) is not None)

    def _were_gradients_cleared(self) -> bool:
        """Waits for the device only if they were written to and something is kept apart."""
        if (first := next(self._model_gradients(), None)) is None:
            return True
        written = first._version != self._left_version
        if not (written and (self.weights.halves or self.pile)) or is_marked(first):
            return False
        return not largest_magnitudes(list(self._model_gradients())).any()

    def _forget_passes(self) -> None:
        self.pile, self._accumulating, self._left_version = None, False, None
        self.gradients.forget_earlier()
        self.weights.drop_gradients()

    def _finish_step(self) -> None:
        self._forget_passes()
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
    if outer := _enclosing(optimizers, scaler):
        yield loss.float() * _beside(loss, outer.scale)
        return
    for each in optimizers:
        each.begin_pass()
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
            each.make_way(pile)
        try:
            for each in optimizers:
                each.open = pile
            yield loss.float() * _beside(loss, pile.scale)
        except BaseException:
            for each in reversed(starting):
                each.gradients.roll_back(each.unscaled_in_place)
            raise
        finally:
            for each in optimizers:
                each.end_pass()
    # The ranks average only what is in `.grad` at the last pass, and must agree on its overflow.
    params = (p for each in optimizers for group in each.weights.model_groups for p in group)
    if delay_unscale or reduction_is_postponed(params):
        for each in optimizers:
            each.pile, each.unreduced_loss = pile, None if delay_unscale else loss.detach()
        return
    scaler.settle()  # another pass may have run inside this one
    if len(optimizers) > 1:
        separate(dict.fromkeys(p for each in optimizers for p in each.unscaled_in_place))
    done: frozenset[Tensor] = frozenset()
    for each in optimizers:
        each.unscale(pile, except_for=done)
        if each is not optimizers[-1]:  # optimizers may share parameters
            done = done.union(each.unscaled_in_place)
    if not delay_check:
        scaler.check(loss)


def _enclosing(optimizers: Sequence[ScaledOptimizer], scaler: LossScale) -> Pile | None:
    """That of an open block for the same optimizers, which will unscale this pass with its own."""
    outer = next((each.open for each in optimizers if each.open), None)
    if outer and (outer.scaler is not scaler or any(each.open is not outer for each in optimizers)):
        raise RuntimeError(
            "Nested scale_loss blocks that share an optimizer need the same loss_id, and the outer "
            "one must list all the optimizers. Put the blocks one after the other."
        )
    return outer


def _beside(loss: Tensor, scale: Scale) -> Scale:
    return scale.to(loss.device) if isinstance(scale, Tensor) else scale
