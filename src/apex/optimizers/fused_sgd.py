from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT, required

import amp_C
from apexjit.ops.lists import Scalar
from apexjit.ops.optimizers.sgd import sgd
from apexjit.ops.optimizers.updates import Decay
from apexjit.ops.sharing import gradients
from apexjit.optim.base import Closure, FusedOptimizer, Scaling
from apexjit.optim.cohort import Cohort
from apexjit.optim.options import clip_limit


class FusedSGD(FusedOptimizer):
    """SGD with torch's momentum and dampening.

    Args:
        wd_after_momentum: keep weight decay out of the momentum buffer.
        materialize_master_grads: if False, amp gives master weights no gradients of their own,
            and `step` reads and unscales the model's.
        master_weights: update float32 copies of 16-bit parameters.
        max_grad_norm: clip the L2 norm of all the gradients together, within the step.
    """

    _STATE = ("momentum_buffer",)
    _WIDE_STATE = False
    _COUNTS_STEPS = False

    multi_tensor_sgd = staticmethod(amp_C.multi_tensor_sgd)

    wd_after_momentum: bool
    materialize_master_grads: bool
    most_recent_scale: float
    scale_set_by_backward: bool
    # Set by amp around a step: for each group, the parameters whose gradients to use.
    _grad_sources: list[list[Tensor]] | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: Any = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
        *,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        for name, value in defaults.items():
            if value is not required and value < 0:
                raise ValueError(f"{name} is {value!r}; use zero or more.")
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError(
                f"nesterov needs a momentum and no dampening, but got {momentum} and {dampening}."
            )
        super().__init__(
            params,
            defaults | {"dampening": dampening, "nesterov": nesterov},
            wd_after_momentum=wd_after_momentum,
            materialize_master_grads=materialize_master_grads,
            most_recent_scale=1.0,
            scale_set_by_backward=False,
            set_grad_none=set_grad_none,
            master_weights=master_weights,
            max_grad_norm=clip_limit(max_grad_norm),
        )

    def step(self, closure: Closure = None) -> Any:
        """Update every parameter that has a gradient. Returns what the closure returns."""
        loss = self._evaluate(closure)
        self._step_unscaling(None)
        return loss

    def _step_unscaling(self, grads: list[list[Any]] | None, scale: Scalar = 1) -> None:
        if self._grad_sources is not None:
            grads = list(map(gradients, self._grad_sources))
        scale = scale * self.most_recent_scale
        unit = not isinstance(scale, Tensor) and scale == 1
        self._step(grads=grads, grad_scale=None if unit else 1 / scale)
        self.most_recent_scale, self.scale_set_by_backward = 1.0, False

    def _update(self, cohort: Cohort, scaling: Scaling) -> None:
        group = cohort.group
        parts = cohort.split(cohort.fresh) if cohort.fresh else {False: cohort}
        for first_run, part in parts.items():
            sgd(
                part.grads,
                part.weights,
                *part.buffers,
                lr=group["lr"],
                momentum=group["momentum"],
                dampening=group["dampening"],
                nesterov=group["nesterov"],
                decay=Decay.of(group["weight_decay"], decoupled=self.wd_after_momentum),
                first_run=first_run,
                grad_scale=scaling.factor,
            )
