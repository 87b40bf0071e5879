from torch.optim.optimizer import ParamsT

from apexjit.optim.lamb import LambBase, lamb_defaults
from apexjit.optim.options import refuse_amsgrad


class FusedLAMB(LambBase):
    """`apex.optimizers.FusedLAMB` without `use_nvlamb`."""

    use_nvlamb = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
    ) -> None:
        refuse_amsgrad(amsgrad, "FusedLAMB")
        defaults = lamb_defaults(
            lr, bias_correction, betas, eps, weight_decay, grad_averaging, max_grad_norm
        )
        mode = int(bool(adam_w_mode))
        super().__init__(params, defaults, adam_w_mode=mode, set_grad_none=set_grad_none)
