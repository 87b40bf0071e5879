import torch

from apex import optimizers


def step(optimizer, dtype=torch.float32, **options):
    param = torch.zeros(8, dtype=dtype, requires_grad=True)
    param.grad = torch.zeros_like(param)
    optimizer([param], lr=0.1, **options).step()


step(optimizers.FusedAdam)
step(optimizers.FusedAdam, torch.float16, capturable=True, master_weights=True)
step(optimizers.FusedAdam, torch.bfloat16, state_dtype=torch.bfloat16, stochastic_rounding=True)
step(optimizers.FusedLAMB, max_grad_norm=None)
step(optimizers.FusedSGD, momentum=0.9)
step(optimizers.FusedAdagrad)
step(optimizers.FusedNovoGrad)
