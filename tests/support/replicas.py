"""A small model that ranks train together, and the same training in one process."""

import copy

import torch
from torch import nn

from support.numerics import BF16, F16, F32, F64

WIDTH = 12
ROWS = 12  # divides among one, two and three ranks

# Relative to a tensor's largest entry. In 16 bits each rank rounds its own part of every sum.
TOLERANCE = {F64: 1e-11, F32: 2e-5, F16: 2**-8, BF16: 2**-5}


class Branches(nn.Module):
    """`forward(x, branches)` adds up the chosen ones of three branches."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(WIDTH, 7)
        self.branches = nn.ModuleList(nn.Linear(7, 5) for _ in range(3))
        self.head = nn.Linear(5, 1)

    def forward(self, x, branches=(0, 1, 2)):
        x = self.stem(x.to(self.stem.weight.dtype)).tanh()
        return self.head(sum(self.branches[i](x) for i in branches).tanh())


def models(rank, dtype=F32, make=Branches):
    """The same model twice: for the ranks, and for one process."""
    model = make().to(rank.device, dtype)
    return model, copy.deepcopy(model)


def batches(rank, count):
    return list(torch.randn(count, ROWS, WIDTH).to(rank.device))


def loss_of(output):
    return (output.to(torch.promote_types(output.dtype, F32)) - 1).square().mean()


def gradients(model):
    return [param.grad for param in model.parameters()]


def assert_near(got, expected, precision=None):
    """For lists of tensors, in which None matches only None."""
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None and theirs.numel():
            room = TOLERANCE[precision or ours.dtype] * theirs.abs().max().item()
            ours, theirs = (tensor.detach().cpu().double() for tensor in (ours, theirs))
            torch.testing.assert_close(ours, theirs, rtol=0, atol=room)


def snapshot(tensors):
    return [tensor.detach().clone() for tensor in tensors]


def assert_same_on_all_ranks(rank, tensors):
    first, *others = rank.gather([None if t is None else t.detach().cpu() for t in tensors])
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
