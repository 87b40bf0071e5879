"""Casting a model to float16, and copying between its weights and their masters."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from apex.fp16_utils.loss_scaler import to_python_float as to_python_float
from apexjit.ops import lists
from apexjit.precision import containers, models
from apexjit.precision.manual import pieces_of

Module = TypeVar("Module", bound=nn.Module)

clip_grad_norm = nn.utils.clip_grad_norm_


class tofp16(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return input.half()


class FP16Model(nn.Module):
    """Runs `network` in float16, but for its batch norms. Outputs are left as they come."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        inputs, kwargs = containers.cast((inputs, kwargs), torch.float16)
        return self.network(*inputs, **kwargs)


def BN_convert_float(module: Module) -> Module:
    """Cast every affine batch norm in `module` to float32."""
    for norm in filter(models.is_affine_batch_norm, module.modules()):
        norm.float()
    return module


def network_to_half(network: nn.Module) -> nn.Sequential:
    """`network` in float16, but for its batch norms, behind a cast of its input."""
    return nn.Sequential(tofp16(), convert_network(BN_convert_float(network), torch.float16))


def convert_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast the module's own floating parameters, gradients and buffers."""
    models.cast_module(module, dtype)


def convert_network(network: Module, dtype: torch.dtype) -> Module:
    """Cast every submodule but the affine batch norms."""
    models.cast_network(network, dtype, keep_batch_norm=True)
    return network


def prep_param_lists(
    model: nn.Module, flat_master: bool = False
) -> tuple[list[nn.Parameter], list[Tensor]]:
    """The trainable parameters, and float32 copies of them: in one tensor if `flat_master`."""
    params = [param for param in model.parameters() if param.requires_grad]
    if not flat_master:
        return params, [p.detach().to(torch.float32, copy=True).requires_grad_() for p in params]
    master = nn.Parameter(torch.cat([param.detach().float().flatten() for param in params]))
    master.grad = torch.zeros_like(master)
    return params, [master]


def model_grads_to_master_grads(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    """Copy the gradients as they are. A missing one gives None, or zeros in a flat master."""
    if flat_master:
        flat = master_params[0]
        flat.grad = torch.zeros_like(flat) if flat.grad is None else flat.grad.detach().zero_()
        targets = pieces_of(flat.grad, model_params)
        pairs = [(p.grad, t) for p, t in zip(model_params, targets, strict=True)]
    else:
        pairs = []
        for param, master in zip(model_params, master_params, strict=True):
            if param.grad is None:
                master.grad = None
                continue
            if master.grad is None:
                master.grad = torch.empty_like(master)
            pairs.append((param.grad, master.grad))
    present = [(grad.to_dense(), target) for grad, target in pairs if grad is not None]
    lists.scale([grad for grad, _ in present], [target for _, target in present], 1)


def master_params_to_model_params(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    masters = pieces_of(master_params[0], model_params) if flat_master else list(master_params)
    lists.scale(masters, list(model_params), 1)
