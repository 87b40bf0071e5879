from copy import copy
from itertools import repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import amp_C
from apexjit.ops.optimizers.novograd import gradient_norms, novograd
from apexjit.optim.base import FusedOptimizer, Scaling
from apexjit.optim.cohort import HALF, Cohort, State
from apexjit.optim.options import refuse_amsgrad

_NORM = "running_norm"


class FusedNovoGrad(FusedOptimizer):
    """NovoGrad: momentum over gradients that are divided by a running norm for each tensor.

    Each parameter's state holds its norm, as a view of `group["exp_avg_sq"]`: a vector for the
    16-bit parameters of the latest step, and one for the others.

    Args:
        reg_inside_moment: let weight decay enter the momentum.
        grad_averaging: weigh the gradient by 1 - beta1 in the momentum, not by 1.
        norm_type: 2, or 0 for the largest magnitude.
        init_zero: start a running norm at zero, not at the first gradient's.
        master_weights: update float32 copies of 16-bit parameters.
    """

    _STATE = ("exp_avg",)
    _OTHER_STATE = (_NORM,)
    _WIDE_STATE = False
    _MERGES_GROUPS = False

    multi_tensor_novograd = staticmethod(amp_C.multi_tensor_novograd)

    moment_mode: int

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
        *,
        master_weights: bool = False,
    ) -> None:
        refuse_amsgrad(amsgrad, "FusedNovoGrad")
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "norm_type": norm_type,
            "init_zero": init_zero,
        }
        super().__init__(
            params,
            defaults,
            moment_mode=0 if reg_inside_moment else 1,
            set_grad_none=set_grad_none,
            master_weights=master_weights,
        )
        self._vectors: dict[tuple[int, bool], tuple[Tensor, tuple[Tensor, ...]]] = {}

    def _update(self, cohort: Cohort, scaling: Scaling) -> None:
        group = cohort.group
        vectors = [cohort.params[0].new_empty(0, dtype=torch.float32)] * 2
        for half, part in cohort.split(cohort.are_half()).items():
            norms = vectors[0 if half else 1] = self._norm_vector(part, half)
            novograd(
                part.grads,
                part.weights,
                part.buffers[0],
                norms,
                lr=group["lr"],
                moments=self._moments(group, group["grad_averaging"]),
                weight_decay=group["weight_decay"],
                decay_inside_moment=self.moment_mode == 0,
                max_norm=group["norm_type"] == 0,
            )
        group["exp_avg_sq"] = vectors

    def _norm_vector(self, cohort: Cohort, half: bool) -> Tensor:
        """The parameters' norms as one tensor, made anew unless their states hold its views."""
        group, norms = cohort.group, list(map(dict.get, cohort.states, repeat(_NORM)))
        vector, views = self._vectors.get((id(group), half), (None, ()))
        if vector is not None and len(views) == len(norms) and all(map(is_, views, norms)):
            return vector
        self._refuse_capture("has state still to create; take one step before capturing")
        vector = gradient_norms(cohort.grads, max_norm=group["norm_type"] == 0)
        if group["init_zero"]:
            vector.zero_()
        views = vector.unbind()
        for state, view, norm in zip(cohort.states, views, norms, strict=True):
            state[_NORM] = view if norm is None else view.copy_(norm)
        self._vectors[id(group), half] = vector, views
        return vector

    def _prepare_load(self, saved: dict[str, Any]) -> dict[str, Any]:
        states = {index: copy(state) for index, state in saved["state"].items()}
        for group in saved["param_groups"]:
            own = [states[index] for index in group["params"] if states.get(index)]
            if "exp_avg_sq" in group and not any(_NORM in state for state in own):
                _hand_out_norms(group["exp_avg_sq"], own)
        return super()._prepare_load(saved | {"state": states})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._vectors = {}


def _hand_out_norms(vectors: list[Tensor], states: list[State]) -> None:
    """NVIDIA's checkpoints have only the vectors, which follow the order of the parameters."""
    for half, vector in zip((True, False), vectors, strict=True):
        owners = [state for state in states if (state["exp_avg"].dtype in HALF) == half]
        if len(owners) != len(vector):
            raise ValueError(
                f"The checkpoint has {len(vector)} running norms for {len(owners)} parameters. "
                'Delete "exp_avg_sq" from its groups to start them afresh.'
            )
        for state, norm in zip(owners, vector, strict=True):
            state[_NORM] = norm
