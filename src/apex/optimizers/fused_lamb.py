from torch import Tensor
from torch.optim.optimizer import ParamsT

import amp_C
from apexjit.optim.lamb import LambBase, lamb_defaults
from apexjit.optim.options import refuse_amsgrad


class FusedLAMB(LambBase):
    """LAMB: Adam's update, rescaled for each tensor to the size of its weights.

    After `step`, `.grad` holds that update before rescaling.

    Args:
        grad_averaging: weigh the gradient by 1 - beta1 in the first moment, not by 1.
        max_grad_norm: a group clips its gradients if the norm of all groups' exceeds this.
            Zero or None turns clipping off.
        use_nvlamb: also rescale in groups without weight decay.
        master_weights: update float32 copies of 16-bit parameters.
    """

    multi_tensor_l2norm = staticmethod(amp_C.multi_tensor_l2norm)
    multi_tensor_lamb = staticmethod(amp_C.multi_tensor_lamb)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        *,
        master_weights: bool = False,
    ) -> None:
        refuse_amsgrad(amsgrad, "FusedLAMB")
        super().__init__(
            params,
            lamb_defaults(
                lr, bias_correction, betas, eps, weight_decay, grad_averaging, max_grad_norm
            ),
            adam_w_mode=int(bool(adam_w_mode)),
            set_grad_none=set_grad_none,
            use_nvlamb=use_nvlamb,
            master_weights=master_weights,
        )
