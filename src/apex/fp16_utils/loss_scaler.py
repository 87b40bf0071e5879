"""Loss scalers for scripts that unscale and skip steps themselves."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from apexjit.precision.gradients import any_not_finite
from apexjit.precision.scaling import next_scale_by_iteration


def to_python_float(t: Any) -> Any:
    return t.item() if hasattr(t, "item") else t[0]


class LossScaler:
    """A scale that never changes."""

    def __init__(self, scale: float = 1) -> None:
        self.cur_scale = scale

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return False

    def update_scale(self, overflow: bool) -> None:
        """A static scale ignores the outcome."""

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        (loss.float() * float(self.cur_scale)).backward(retain_graph=retain_graph)

    def scale_gradient(
        self, module: torch.nn.Module, grad_in: Sequence[Tensor | None], grad_out: object
    ) -> tuple[Tensor | None, ...]:
        """A backward hook that scales the gradients of a module's inputs."""
        return tuple(None if grad is None else grad * self.cur_scale for grad in grad_in)


class DynamicLossScaler(LossScaler):
    """A scale that falls on overflow, not below 1, and rises every `scale_window` clean steps."""

    def __init__(
        self, init_scale: float = 2**32, scale_factor: float = 2.0, scale_window: int = 1000
    ) -> None:
        super().__init__(init_scale)
        self.scale_factor, self.scale_window = scale_factor, scale_window
        self.cur_iter, self.last_overflow_iter = 0, -1

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return any_not_finite([param.grad for param in params if param.grad is not None])

    def update_scale(self, overflow: bool) -> None:
        next_scale_by_iteration(self, overflow)
