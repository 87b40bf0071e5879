"""Small models and losses whose true gradients are known, for tests of mixed precision."""

import torch
from torch import nn

from apex import amp

INF = float("inf")


class Sum(nn.Module):
    """Its loss is linear, so a pass with `slope` gives every parameter exactly that gradient.

    At O2 `weight` and `spare` are 16-bit, and the batch norm's two stay in float32.
    """

    def __init__(self):
        super().__init__()
        self.weight, self.spare = nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(3))
        self.norm = nn.BatchNorm1d(2)

    def forward(self, slope, without=()):
        return slope * sum(p.float().sum() for n, p in self.named_parameters() if n not in without)


def network(device="cpu"):
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 8)
    return nn.Sequential(*layers).to(device)


def initialize(model, level="O2", optimizer=torch.optim.SGD, lr=1.0, **options):
    optimizer = optimizer(model.parameters(), lr=lr)
    return amp.initialize(model, optimizer, opt_level=level, **{"verbosity": 0, **options})


def backward(loss, optimizers, **options):
    with amp.scale_loss(loss, optimizers, **options) as scaled:
        scaled.backward()


def train(model, optimizer, steps):
    """Each step's batch depends only on its number."""
    device = next(model.parameters()).device
    for step in steps:
        batch = torch.randn(12, 8, generator=torch.Generator().manual_seed(step)).to(device)
        optimizer.zero_grad()
        backward(0.1 * model(batch).float().square().mean(), optimizer)
        optimizer.step()


def values(tensors):
    """The distinct elements of all the tensors; None stands for a missing one."""
    return {x for t in tensors for x in ([None] if t is None else t.detach().flatten().tolist())}


def gradients(optimizer):
    return values(param.grad for param in amp.master_params(optimizer))


def scale(index=0):
    return amp._amp_state.loss_scalers[index].loss_scale()


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)
