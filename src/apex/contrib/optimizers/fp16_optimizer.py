"""The FP16_Optimizer that BERT-era scripts wrap around a fused optimizer."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from apexjit.ops import lists
from apexjit.precision.manual import Groups, ManualOptimizer, pieces_of
from apexjit.precision.scaling import next_scale_by_iteration, positive

_SAVED = ("dynamic_loss_scale", "cur_scale", "cur_iter")
_SAVED_IF_DYNAMIC = ("last_overflow_iter", "scale_factor", "scale_window")


class FP16_Optimizer(ManualOptimizer):
    """Wraps the optimizer of a model that is already in 16 bits, and unscales within `step`.

    Call `optimizer.backward(loss)` in place of `loss.backward()`.

    Args:
        init_optimizer: Any optimizer. Its 16-bit parameters are replaced by float32 masters.
        static_loss_scale: The scale, unless it is dynamic.
        dynamic_loss_scale: Start at 65536, halve on overflow, double after 1000 clean steps.
        dynamic_loss_args: Must be None.
        verbose: Whether to print a line for each skipped step.
    """

    def __init__(
        self,
        init_optimizer: Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: object = None,
        verbose: bool = True,
    ) -> None:
        if dynamic_loss_scale and dynamic_loss_args is not None:
            raise SystemError(
                "dynamic_loss_args is not supported. Set the attributes cur_scale, scale_factor "
                "and scale_window instead."
            )
        self.dynamic_loss_scale, self.verbose = dynamic_loss_scale, verbose
        self.cur_scale = (
            2.0**16 if dynamic_loss_scale else positive("static_loss_scale", static_loss_scale)
        )
        self.cur_iter, self.last_overflow_iter = 0, -1
        self.scale_factor, self.scale_window = 2.0, 1000
        # The older fused optimizers unscale as they update. Today's refuse the same keywords.
        accepted = inspect.signature(init_optimizer.step).parameters
        self._unscales_itself = "grad_norms" in accepted and accepted["scale"].default is not None
        super().__init__(init_optimizer)

    @property
    def fp16_groups(self) -> Groups:
        """The model's parameters, group by group."""
        self._weights.refresh()
        return self._weights.model_groups

    @property
    def fp32_groups(self) -> Groups:
        """What the inner optimizer updates for each of them."""
        self._weights.refresh()
        return [group["params"] for group in self.param_groups]

    def zero_grad(self, set_grads_to_None: bool = True, *, set_to_none: bool = False) -> None:
        self._zero_gradients(set_grads_to_None or set_to_none)

    def backward(self, loss: Tensor) -> None:
        self._backward(loss, self.cur_scale)

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        """Update the weights, unless a gradient is not finite. The closure is not used."""
        stepped = self._step_scaled() if self._unscales_itself else self._step_unscaled()
        if self.dynamic_loss_scale:
            next_scale_by_iteration(self, not stepped)
        else:
            self.cur_iter += 1
        if self.verbose and not stepped:
            print(f"Gradient overflow.  Skipping this step; the loss scale is {self.cur_scale}")

    def state_dict(self) -> dict[str, Any]:
        names = _SAVED + _SAVED_IF_DYNAMIC if self.dynamic_loss_scale else _SAVED
        return {name: getattr(self, name) for name in names} | {
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_groups": self._current(lambda: self.fp32_groups),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the optimizer and the masters. Load the model's own state dict as well."""
        names = _SAVED + _SAVED_IF_DYNAMIC if state_dict["dynamic_loss_scale"] else _SAVED
        settings = {name: state_dict[name] for name in names}
        state, groups = state_dict["optimizer_state_dict"], self.fp32_groups
        if "fp32_groups_flat" in state_dict:
            state, saved = _unflattened(state, state_dict["fp32_groups_flat"], groups)
        else:
            saved = state_dict["fp32_groups"]
        self._load(state, groups, saved)
        vars(self).update(settings)

    def _step_scaled(self) -> bool:
        params = self.fp16_groups
        grads = [[param.grad for param in group] for group in params]
        totals = [lists.norms([grad for grad in group if grad is not None])[0] for group in grads]
        norms = torch.stack([total.to(self._device) for total in totals]).tolist()
        if not all(map(math.isfinite, norms)):
            return False
        scale = self._half_scale or self.cur_scale
        self._update(grads=grads, output_params=params, scale=scale, grad_norms=norms)
        return True

    def _step_unscaled(self) -> bool:
        flag = torch.zeros(1, dtype=torch.int32, device=self._device)
        self._unscale(self.cur_scale, flag)
        if finite := not flag.item():
            self._update()
        self._weights.drop_gradients()
        return finite


def _unflattened(state: Any, flats: list[Tensor], groups: Groups) -> tuple[Any, Groups]:
    """Until December 2019 each group, and each of its moments, was saved as one flat tensor."""
    per_param: dict[int, dict[str, Any]] = {}
    param_groups = []
    masters: Groups = []
    for saved_group, flat, params in zip(state["param_groups"], flats, groups, strict=True):
        first = sum(map(len, masters))
        indices = list(range(first, first + len(params)))
        for key, value in state["state"].get(saved_group["params"][0], {}).items():
            is_flat = isinstance(value, Tensor) and value.shape == flat.shape
            values = _split(value, params) if is_flat else [value] * len(params)
            for index, piece in zip(indices, values, strict=True):
                per_param.setdefault(index, {})[key] = piece
        param_groups.append({**saved_group, "params": indices})
        masters.append(_split(flat, params))
    return {"state": per_param, "param_groups": param_groups}, masters


def _split(flat: Tensor, params: list[Tensor]) -> list[Tensor]:
    return [piece.clone() for piece in pieces_of(flat, params)]
