from typing import Any

from apex.optimizers import fused_sgd
from apexjit.ops.lists import Scalar
from apexjit.optim.base import Closure
from apexjit.optim.explicit import PerGroup, explicit_step


class FusedSGD(fused_sgd.FusedSGD):
    """`apex.optimizers.FusedSGD` with the `step` of the older `FusedAdam`. Norms are unused."""

    def step(
        self,
        closure: Closure = None,
        grads: PerGroup = None,
        output_params: PerGroup = None,
        scale: Scalar = 1.0,
        grad_norms: object = None,
    ) -> Any:
        loss = self._evaluate(closure)
        with explicit_step(self.param_groups, grads, output_params) as by_group:
            self._step_unscaling(by_group, scale)
        return loss
