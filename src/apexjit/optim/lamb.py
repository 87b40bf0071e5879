"""What Apex's three LAMB classes share."""

from apexjit.ops.optimizers.lamb import lamb
from apexjit.ops.optimizers.updates import Decay
from apexjit.optim.base import FusedOptimizer, Scaling
from apexjit.optim.cohort import Cohort, Group


def lamb_defaults(
    lr: object,
    bias_correction: bool,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    grad_averaging: bool,
    max_grad_norm: float | None,
) -> Group:
    return {
        "lr": lr,
        "bias_correction": bias_correction,
        "betas": betas,
        "eps": eps,
        "weight_decay": weight_decay,
        "grad_averaging": grad_averaging,
        "max_grad_norm": max_grad_norm,
    }


class LambBase(FusedOptimizer):
    _STATE = ("exp_avg", "exp_avg_sq")
    _WRITES_GRADS = True

    adam_w_mode: int
    use_nvlamb: bool

    def _needs_norm(self) -> bool:
        return any(group["max_grad_norm"] for group in self.param_groups)

    def _update(self, cohort: Cohort, scaling: Scaling) -> None:
        group = cohort.group
        lamb(
            cohort.grads,
            cohort.weights,
            *cohort.buffers,
            lr=group["lr"],
            moments=self._moments(group, group["grad_averaging"]),
            decay=Decay.of(group["weight_decay"], decoupled=self.adam_w_mode),
            always_adapt=self.use_nvlamb,
            grad_scale=scaling.factor,
            grad_norm=scaling.norm,
            max_grad_norm=group["max_grad_norm"],
            skip=scaling.overflow,
        )
