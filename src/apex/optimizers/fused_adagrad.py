from torch import Tensor
from torch.optim.optimizer import ParamsT

import amp_C
from apexjit.ops.optimizers.adagrad import adagrad
from apexjit.ops.optimizers.updates import Decay
from apexjit.optim.base import FusedOptimizer, Scaling
from apexjit.optim.cohort import Cohort


class FusedAdagrad(FusedOptimizer):
    """Adagrad.

    Args:
        adagrad_w_mode: apply weight decay to the update, as AdamW does, not to the gradient.
        master_weights: update float32 copies of 16-bit parameters.
    """

    _STATE = ("sum",)
    _COUNTS_STEPS = False

    multi_tensor_adagrad = staticmethod(amp_C.multi_tensor_adagrad)

    adagrad_w_mode: int

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
        *,
        master_weights: bool = False,
    ) -> None:
        super().__init__(
            params,
            {"lr": lr, "eps": eps, "weight_decay": weight_decay},
            adagrad_w_mode=int(bool(adagrad_w_mode)),
            set_grad_none=set_grad_none,
            master_weights=master_weights,
        )

    def _update(self, cohort: Cohort, scaling: Scaling) -> None:
        group = cohort.group
        adagrad(
            cohort.grads,
            cohort.weights,
            *cohort.buffers,
            lr=group["lr"],
            eps=group["eps"],
            decay=Decay.of(group["weight_decay"], decoupled=self.adagrad_w_mode),
        )
