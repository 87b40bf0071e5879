from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim.optimizer import ParamsT

import amp_C
from apexjit.ops.optimizers.adam import adam
from apexjit.ops.optimizers.rounding import rounding_keys
from apexjit.ops.optimizers.updates import Decay
from apexjit.optim.base import Closure, FusedOptimizer, Scaling
from apexjit.optim.cohort import Cohort, Group
from apexjit.optim.options import clip_limit, refuse_amsgrad


class FusedAdam(FusedOptimizer):
    """AdamW, or Adam with `adam_w_mode=False`. A group's parameters share one step count.

    Args:
        capturable: keep learning rates and step counts on the device, so that a CUDA graph can
            capture `step` and a `GradScaler` need not wait for it.
        master_weights: update float32 copies of 16-bit parameters. Needs `capturable`.
        max_grad_norm: clip the L2 norm of all the gradients together, within the step.
        state_dtype: `torch.bfloat16` halves the moments' memory. Use it with the next option.
        stochastic_rounding: round bfloat16 moments and parameters up or down at random, so that
            small changes survive on average. A group's `rounding_seed` selects the bits.
    """

    _STATE = ("exp_avg", "exp_avg_sq")

    multi_tensor_adam = staticmethod(amp_C.multi_tensor_adam)
    multi_tensor_adam_capturable = staticmethod(amp_C.multi_tensor_adam_capturable)
    multi_tensor_adam_capturable_master = staticmethod(amp_C.multi_tensor_adam_capturable_master)

    adam_w_mode: int
    state_dtype: torch.dtype | None
    stochastic_rounding: bool

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        *,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        refuse_amsgrad(amsgrad, "FusedAdam")
        if master_weights and not capturable:
            raise RuntimeError("master_weights=True needs capturable=True as well.")
        if state_dtype not in (None, torch.float32, torch.bfloat16):
            raise ValueError(
                f"state_dtype is {state_dtype!r}; use torch.float32 or torch.bfloat16."
            )
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        super().__init__(
            params,
            defaults | {"rounding_seed": 0} if stochastic_rounding else defaults,
            adam_w_mode=int(bool(adam_w_mode)),
            set_grad_none=set_grad_none,
            capturable=capturable,
            master_weights=master_weights,
            max_grad_norm=clip_limit(max_grad_norm),
            state_dtype=state_dtype,
            stochastic_rounding=stochastic_rounding,
        )

    @property
    def param_groups_master(self) -> list[Group]:
        """Each group's master weights, or None for each parameter if there are to be none."""
        return self._master_groups(lambda param: param.detach() if self.master_weights else None)

    def step(
        self,
        closure: Closure = None,
        grads: None = None,
        output_params: None = None,
        scale: None = None,
        grad_norms: None = None,
        grad_scaler: GradScaler | None = None,
    ) -> Any:
        """Update every parameter that has a gradient. Returns what the closure returns."""
        if any(old is not None for old in (grads, output_params, scale, grad_norms)):
            raise RuntimeError(
                "FusedAdam.step takes no grads, output_params, scale or grad_norms; "
                "apex.contrib.optimizers.FusedAdam does."
            )
        loss = self._evaluate(closure)
        self._step(grad_scaler)
        return loss

    def _update(self, cohort: Cohort, scaling: Scaling) -> None:
        group, keys = cohort.group, None
        if self.stochastic_rounding:
            keys = rounding_keys(group["rounding_seed"], cohort.places, cohort.params[0].device)
        adam(
            cohort.grads,
            cohort.weights,
            *cohort.buffers,
            lr=group["lr"],
            moments=self._moments(group),
            decay=Decay.of(group["weight_decay"], decoupled=self.adam_w_mode),
            grad_scale=scaling.factor,
            store_grads=scaling.unscales,
            rounding_keys=keys,
            skip=scaling.overflow,
        )

    def _count_step(self, groups: list[Group], overflow: Tensor | None) -> None:
        super()._count_step([group for group in groups if group["params"]], overflow)

    def _state_dtype(self, param: Tensor) -> torch.dtype:
        if self.stochastic_rounding and param.dtype is torch.float16 and not self.master_weights:
            raise ValueError(
                "stochastic_rounding rounds to bfloat16, but a parameter is torch.float16. "
                "Use bfloat16 parameters, or master_weights=True."
            )
        return self.state_dtype or super()._state_dtype(param)
