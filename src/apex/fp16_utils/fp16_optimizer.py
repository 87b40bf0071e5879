"""An optimizer wrapper that keeps master weights and scales the loss."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from apex.amp.scaler import LossScaler
from apexjit.precision.manual import ManualOptimizer


class FP16_Optimizer(ManualOptimizer):
    """Wraps the optimizer of a model that is already in 16 bits.

    Call `optimizer.backward(loss)` in place of `loss.backward()`.

    Args:
        init_optimizer: Its 16-bit parameters are replaced by float32 masters.
        static_loss_scale: The scale, unless it is dynamic.
        dynamic_loss_scale: Whether to adapt the scale and skip the steps that overflow.
        dynamic_loss_args: Keywords for `apex.amp.scaler.LossScaler`.
        verbose: Whether to print a line for each skipped step.
    """

    def __init__(
        self,
        init_optimizer: Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        self.dynamic_loss_scale, self.verbose = dynamic_loss_scale, verbose
        self.loss_scaler = (
            LossScaler("dynamic", **(dynamic_loss_args or {}))
            if dynamic_loss_scale
            else LossScaler(static_loss_scale)
        )
        self.overflow, self.first_closure_call_this_step = False, True
        super().__init__(init_optimizer)

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.value

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler.value = value

    @property
    def fp16_groups(self) -> list[list[Tensor]]:
        return self._by_group()[0]

    @property
    def fp32_from_fp16_groups(self) -> list[list[Tensor]]:
        return self._by_group()[1]

    @property
    def fp32_from_fp32_groups(self) -> list[list[Tensor]]:
        return self._by_group()[2]

    @property
    def all_fp16_params(self) -> list[Tensor]:
        return self._weights.halves

    @property
    def all_fp32_from_fp16_params(self) -> list[Tensor]:
        return self._weights.masters

    @property
    def all_fp32_from_fp32_params(self) -> list[Tensor]:
        return self._weights.direct

    def maybe_print(self, msg: str) -> None:
        if self.verbose:
            print(msg)

    def zero_grad(self, set_grads_to_None: bool = False, *, set_to_none: bool = False) -> None:
        self._zero_gradients(set_grads_to_None or set_to_none)

    def backward(
        self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False
    ) -> None:
        """Backpropagate the scaled loss. Gradients add up until `zero_grad`."""
        self._backward(loss, self.loss_scale, retain_graph)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        """Give the masters their true gradients, and set `overflow`."""
        scaler = self.loss_scaler
        scale = scaler.begin(self._device)
        self._unscale(float(scale), scaler.flag if scaler.dynamic else None)
        self.overflow = scaler.check_now(self._loss)

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Tensor | int:
        """Clip the true gradients and return their norm, or -1 after an overflow."""
        if self.overflow:
            return -1
        params = self._weights.masters + self._weights.direct
        return torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type)

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """The true gradients of each group, or None after an overflow."""
        if self.overflow:
            return None
        return [[param.grad for param in group["params"]] for group in self.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights, unless the gradients overflowed.

        A closure must call `zero_grad` and `backward`. It is run again until nothing overflows.
        """
        if closure is not None:
            self.first_closure_call_this_step = True
            try:
                return self._update(lambda: self._evaluate(closure))
            finally:
                self.first_closure_call_this_step = True
        if self.overflow:
            self._report_overflow("Skipping this step")
            return None
        return self._update()

    def state_dict(self) -> dict[str, Any]:
        return {
            "loss_scaler": self.loss_scaler,
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "first_closure_call_this_step": self.first_closure_call_this_step,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": self._current(lambda: self.fp32_from_fp16_groups),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the optimizer and the masters. Load the model's own state dict as well."""
        scaler = _own_copy(state_dict["loss_scaler"])
        masters, saved = self.fp32_from_fp16_groups, state_dict["fp32_from_fp16"]
        self._load(state_dict["optimizer_state_dict"], masters, saved)
        self.loss_scaler, self.dynamic_loss_scale = scaler, state_dict["dynamic_loss_scale"]
        self.overflow = state_dict["overflow"]
        self.first_closure_call_this_step = state_dict["first_closure_call_this_step"]

    def __getstate__(self) -> NoReturn:
        raise RuntimeError("FP16_Optimizer cannot be pickled. Save its state_dict() instead.")

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        if not self.first_closure_call_this_step:
            self._weights.publish()
        self.first_closure_call_this_step = False
        while True:
            scale, loss = self.loss_scale, closure()
            if not self.overflow:
                return loss
            if self.loss_scale >= scale:
                raise RuntimeError(
                    f"The closure's gradients are not finite even at a loss scale of {scale}. "
                    "Check that its loss is finite and that it calls optimizer.zero_grad()."
                )
            self._report_overflow("Running the closure again")

    def _report_overflow(self, action: str) -> None:
        self.maybe_print(f"Gradient overflow.  {action}; the loss scale is now {self.loss_scale}")


def _own_copy(saved: Any) -> LossScaler:
    """Checkpoints from before 2019 hold one of the scalers of `fp16_utils.loss_scaler`."""
    if isinstance(saved, LossScaler):
        scaler = LossScaler(1.0)
        scaler.__setstate__(saved.__getstate__())
        return scaler
    if not hasattr(saved, "scale_window"):
        return LossScaler(saved.cur_scale)
    scaler = LossScaler("dynamic", 1.0, saved.scale_factor, saved.scale_window, 1.0, float("inf"))
    since_overflow = saved.cur_iter - saved.last_overflow_iter - 1
    scaler.restore(saved.cur_scale, since_overflow % saved.scale_window)
    return scaler
