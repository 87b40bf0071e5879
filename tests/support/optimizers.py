"""Float64 oracles for the optimizers, one tensor at a time, and models to try them on."""

from functools import partial

import torch

from apex import optimizers
from apex.contrib import optimizers as older
from support.numerics import F32

SHAPES = [(5, 8), (7,), (), (2, 4, 3, 2)]

# Options are chosen so that every one of them has state that matters.
MAKERS = {
    "adam": partial(optimizers.FusedAdam, lr=0.05, weight_decay=0.1),
    "adam-capturable": partial(optimizers.FusedAdam, lr=0.05, capturable=True, master_weights=True),
    "sgd": partial(optimizers.FusedSGD, lr=0.05, momentum=0.9, dampening=0.3),
    "lamb": partial(optimizers.FusedLAMB, lr=0.05),
    "lamb-mixed": partial(
        optimizers.FusedMixedPrecisionLamb, lr=0.05, reduced_precision_dtype=torch.float16
    ),
    "novograd": partial(optimizers.FusedNovoGrad, lr=0.05, weight_decay=0.1),
    "adagrad": partial(optimizers.FusedAdagrad, lr=0.05),
    "older-adam": partial(older.FusedAdam, lr=0.05, max_grad_norm=1.0),
}


def parameters(device, dtype=F32, shapes=SHAPES):
    """The same values at every call."""
    return [tensor.requires_grad_() for tensor in values(-1, device, dtype, shapes)]


def values(seed, device, dtype=F32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def give_grads(params, seed, factor=1):
    generator = torch.Generator().manual_seed(seed)
    for param in params:
        param.grad = (torch.randn(param.shape, generator=generator) * factor).to(param)


def all_params(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps):
    for step in steps:
        give_grads(all_params(optimizer), step)
        optimizer.step()
    return optimizer


def snapshot(optimizer):
    """Copies of everything that a step may change."""
    state = [{**optimizer.state.get(param, {}), "param": param} for param in all_params(optimizer)]
    state += [{"step": group.get("step", 0)} for group in optimizer.param_groups]
    return [{k: torch.as_tensor(v).detach().clone() for k, v in own.items()} for own in state]


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def corrections(betas, step, bias_correction):
    return [1 - beta**step if bias_correction else 1 for beta in betas]


def adam_update(g, p, m, v, betas, eps, step, mode, bias_correction, decay, averaging=True):
    """The update before the learning rate, and the new moments."""
    g = g if mode else g + decay * p
    m = betas[0] * m + (1 - betas[0] if averaging else 1) * g
    v = betas[1] * v + (1 - betas[1]) * g * g
    first, second = corrections(betas, step, bias_correction)
    return m / first / ((v / second).sqrt() + eps) + (decay * p if mode else 0), m, v


def trust_ratio(weight_norm, update_norm, adaptive):
    return weight_norm / update_norm if adaptive and weight_norm and update_norm else 1


def sgd(g, p, buffer, decay, momentum, dampening, lr, nesterov, first_run, late_decay):
    d = g if late_decay else g + decay * p
    if momentum:
        buffer = d if first_run else momentum * buffer + (1 - dampening) * d
        d = d + momentum * buffer if nesterov else buffer
    return p - lr * (d + decay * p if late_decay else d), buffer


def adagrad(g, p, total, lr, eps, mode, decay):
    g = g if mode else g + decay * p
    total = total + g * g
    return p - lr * (g / (total.sqrt() + eps) + (decay * p if mode else 0)), total


def novograd(g, p, m, norm, lr, betas, eps, step, bias_correction, decay, averaging, mode, kind):
    if kind == 0:
        norm = betas[1] * norm + (1 - betas[1]) * (g.abs().max() if g.numel() else 0)
    else:
        norm = (betas[1] * norm**2 + (1 - betas[1]) * g.square().sum()).sqrt()
    first, second = corrections(betas, step, bias_correction)
    spread, gain = norm / second**0.5 + eps, 1 - betas[0] if averaging else 1
    if mode == 0:
        m = betas[0] * m + gain * (g / spread + decay * p)
        return p - lr * m / first, m, norm
    m = betas[0] * m + gain * g
    return p - lr * (m / first / spread + decay * p), m, norm
