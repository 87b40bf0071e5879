from collections.abc import Sequence
from operator import itemgetter
from typing import Any, cast

import torch
from torch.optim.optimizer import ParamsT

from apexjit.ops.lists import Scalar, clip_factor
from apexjit.ops.optimizers.adam import adam
from apexjit.ops.optimizers.updates import Decay, Moments, corrected_rate
from apexjit.optim.base import Closure, FusedOptimizer, Scaling
from apexjit.optim.clipping import total_norm
from apexjit.optim.cohort import Cohort
from apexjit.optim.explicit import PerGroup, explicit_step
from apexjit.optim.options import refuse_amsgrad


class FusedAdam(FusedOptimizer):
    """The older AdamW. Bias correction scales the learning rate, and so weight decay too.

    Each parameter has its own step count. `use_mt` and `amp_scale_adjustment` have no effect.

    Args:
        eps_inside_sqrt: divide by sqrt(v + eps), not sqrt(v) + eps.
        max_grad_norm: if positive, each group clips its gradients by their own norm.
    """

    _STATE = ("exp_avg", "exp_avg_sq")
    _COUNTS_STEPS = False
    _MERGES_GROUPS = False

    eps_mode: int
    _given_norms: dict[int, Scalar | None]  # by the id of a group

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
        use_mt: bool = False,
        amp_scale_adjustment: float = 1.0,
    ) -> None:
        refuse_amsgrad(amsgrad, "FusedAdam")
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "max_grad_norm": max_grad_norm,
        }
        super().__init__(params, defaults, eps_mode=0 if eps_inside_sqrt else 1)

    def step(
        self,
        closure: Closure = None,
        grads: PerGroup = None,
        output_params: PerGroup = None,
        scale: Scalar = 1.0,
        grad_norms: Sequence[Scalar | None] | None = None,
    ) -> Any:
        """Update every parameter that has a gradient. Returns what the closure returns.

        Args:
            grads: used in place of `.grad`: a list for each group, or one list for a lone group.
            output_params: receive copies of the updated parameters; arranged like `grads`.
            scale: what the gradients have been multiplied by.
            grad_norms: each group's norm before unscaling, if the caller has it already.
        """
        groups = self.param_groups
        norms = [None] * len(groups) if grad_norms is None else list(grad_norms)
        if len(norms) != len(groups):
            raise ValueError(f"grad_norms has {len(norms)} entries; give one for each group.")
        self._given_norms = dict(zip(map(id, groups), norms, strict=True))
        loss = self._evaluate(closure)
        self._refuse_capture("counts steps on the host; use apex.optimizers.FusedAdam")
        with explicit_step(groups, grads, output_params) as by_group:
            self._step(grads=by_group, grad_scale=1 / scale)
        return loss

    def _update(self, cohort: Cohort, scaling: Scaling) -> None:
        group, factor = cohort.group, cast(Scalar, scaling.factor)
        if (group["max_grad_norm"] or 0) > 0:
            given = self._given_norms[id(group)]
            norm = total_norm([cohort.grads]) if given is None else given
            factor = factor * clip_factor(torch.as_tensor(norm * factor), group["max_grad_norm"])
        for state in cohort.states:
            state["step"] = int(state.get("step", 0)) + 1
        for step, part in cohort.split(list(map(itemgetter("step"), cohort.states))).items():
            options = step, group["betas"], group["eps"]
            corrections = Moments.of(*options, bias_correction=group["bias_correction"])
            adam(
                part.grads,
                part.weights,
                *part.buffers,
                lr=corrected_rate(group["lr"], corrections),
                moments=Moments.of(*options, bias_correction=False),
                decay=Decay.of(group["weight_decay"], decoupled=True),
                grad_scale=factor,
                eps_inside_sqrt=self.eps_mode == 0,
            )
