from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim.optimizer import ParamsT

import amp_C
from apexjit.optim.base import Closure
from apexjit.optim.cohort import HALF, Group
from apexjit.optim.lamb import LambBase, lamb_defaults
from apexjit.optim.options import refuse_amsgrad


class FusedMixedPrecisionLamb(LambBase):
    """`FusedLAMB` with learning rates and step counts on the device, for graphs and `GradScaler`.

    A step whose gradient norm is not finite changes nothing and is not counted.

    Args:
        step: the count to start from.
        reduced_precision_dtype: float16 or bfloat16. Either makes `step` update float32 copies
            of all 16-bit parameters.
    """

    _SKIPS_OVERFLOW = True

    multi_tensor_l2norm = staticmethod(amp_C.multi_tensor_l2norm_mp)
    multi_tensor_lamb = staticmethod(amp_C.multi_tensor_lamb_mp)

    reduced_precision_dtype: torch.dtype | None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
    ) -> None:
        refuse_amsgrad(amsgrad, "FusedMixedPrecisionLamb")
        if reduced_precision_dtype not in (None, torch.float32, *HALF):
            raise ValueError(
                f"reduced_precision_dtype is {reduced_precision_dtype!r}; "
                "use torch.float16, torch.bfloat16 or None."
            )
        defaults = lamb_defaults(
            lr, bias_correction, betas, eps, weight_decay, grad_averaging, max_grad_norm
        )
        super().__init__(
            params,
            defaults | {"step": int(step)},
            adam_w_mode=int(bool(adam_w_mode)),
            use_nvlamb=use_nvlamb,
            reduced_precision_dtype=reduced_precision_dtype,
            capturable=True,
            master_weights=reduced_precision_dtype in HALF,
        )

    @property
    def param_groups_full_precision(self) -> list[Group]:
        """Each group's master weights, with None for a parameter that needs none."""
        return self._master_groups(lambda param: None)

    def step(self, closure: Closure = None, grad_scaler: GradScaler | None = None) -> Any:
        """Update every parameter that has a gradient. Returns what the closure returns."""
        loss = self._evaluate(closure)
        self._step(grad_scaler)
        return loss
