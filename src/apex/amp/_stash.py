"""Attaches amp to an optimizer, with the private members that training scripts rely on."""

import functools
import warnings
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from apex.amp._amp_state import maybe_print
from apex.amp.scaler import Scalers
from apexjit.precision import HALF_DTYPES
from apexjit.precision.distributed import is_distributed
from apexjit.precision.masters import COPIED_PAIRS
from apexjit.precision.optimizer import ScaledOptimizer
from apexjit.precision.scaling import LossScale


class AmpOptimizerState(ScaledOptimizer):
    """An optimizer's `_amp_stash`."""

    lazy_init_called = True  # masters exist from the start

    def __init__(
        self,
        optimizer: Optimizer,
        scalers: Scalers,
        master_weights: bool,
        originals: Mapping[int, Tensor],
    ) -> None:
        super().__init__(optimizer, master_weights, originals)
        self.scalers = scalers
        self._started = False
        members: Any = optimizer
        members._amp_stash = self
        members._amp_lazy_init = members._lazy_init_maybe_master_weights = self.weights.refresh
        members._master_params_to_model_params = self._copy_to_model
        _route(optimizer, "step", self.step)
        _route(optimizer, "zero_grad", self.zero_grad)
        _route(optimizer, "add_param_group", self._add_param_group)
        if self.weights.enabled and isinstance(optimizer, Optimizer):
            _route(optimizer, "load_state_dict", self._load_state_dict)
            _route(optimizer, "__getstate__", self._state_for_copies)

    def start(self) -> None:
        """Called before each backward pass."""
        self.scalers.used, self.scalers.retired = True, False
        if not self._started:
            self._started = True
            # DistributedDataParallel broadcasts the 16-bit weights alone. Unless every rank has
            # loaded a checkpoint, only masters that hold nothing more are sure to be the same.
            if is_distributed() and not (self.scalers.restored or _has_stepped(self.optimizer)):
                self.weights.round()

    def step(self, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._started and self._would_ignore_gradients():
            warnings.warn(
                f"This {type(self.optimizer).__name__} has never been listed in amp.scale_loss, so "
                "its master weights have no gradients and will not change. Call backward inside "
                "`with amp.scale_loss(loss, optimizers) as scaled_loss:`.",
                stacklevel=3,
            )
        return super().step(own, *args, **kwargs)

    def report_skip(self, scaler: LossScale | None) -> None:
        for index, each in enumerate(self.scalers):
            if each is scaler:
                maybe_print(
                    f"Gradient overflow.  Skipping this step; loss scaler {index} is now at "
                    f"{each.value}"
                )

    @property
    def already_patched(self) -> bool:
        """Whether the next step will be skipped."""
        return self.gate.is_closed()

    @already_patched.setter
    def already_patched(self, skip: bool) -> None:
        if self.gate.is_closed() != skip:
            self.gate.reopen()
            self.gate.closed_by = self.scalers[0] if skip else None

    @property
    def params_have_scaled_gradients(self) -> bool:
        return self.pile is not None

    @property
    def all_fp16_params(self) -> list[Tensor]:
        weights = self.weights
        return weights.halves if weights.enabled else self._direct(half=True)

    @property
    def all_fp32_from_fp16_params(self) -> list[Tensor]:
        return self.weights.masters

    @property
    def all_fp32_params(self) -> list[Tensor]:
        return self._direct(half=False)

    all_fp32_from_fp32_params = all_fp32_params

    @property
    def fp16_groups(self) -> list[list[Tensor]]:
        return self.weights.by_group()[0]

    @property
    def fp32_from_fp16_groups(self) -> list[list[Tensor]]:
        return self.weights.by_group()[1]

    @property
    def fp32_from_fp32_groups(self) -> list[list[Tensor]]:
        return self.weights.by_group()[2]

    def _direct(self, *, half: bool) -> list[Tensor]:
        return [p for p in self.weights.direct if (p.dtype in HALF_DTYPES) == half]

    def _would_ignore_gradients(self) -> bool:
        pairs = zip(self.weights.halves, self.weights.masters, strict=True)
        return any(half.grad is not None and master.grad is None for half, master in pairs)

    def _load_state_dict(self, own: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        self.weights.expect(state_dict)
        return own(state_dict, *args, **kwargs)

    def _state_for_copies(self, own: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Lets `initialize` join a copy's masters to the model that was copied with it."""
        return own() | {COPIED_PAIRS: (self.weights.halves, self.weights.masters)}

    def _copy_to_model(self) -> None:
        self.weights.refresh()
        self.weights.publish()

    def _add_param_group(self, own: Callable[..., None], param_group: dict[str, Any]) -> None:
        own(param_group)
        try:
            self.weights.check_new(self.optimizer.param_groups[-1]["params"])
        except ValueError:
            self.optimizer.param_groups.pop()
            raise
        self.weights.refresh()


def _has_stepped(optimizer: Optimizer) -> bool:
    """Some optimizers, such as Adagrad, have state from the start."""
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    return any(state and state.get("step", 1) != 0 for state in states)


def _route(optimizer: Optimizer, name: str, replacement: Callable[..., Any]) -> None:
    """Send calls of a method to `replacement(method, ...)`. Schedulers need a true bound method."""
    own = getattr(optimizer, name)

    @functools.wraps(getattr(own, "__func__", own))
    def method(self: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        return replacement(own, *args, **kwargs)

    setattr(optimizer, name, MethodType(method, optimizer))
