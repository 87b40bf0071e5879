"""DistributedFusedAdam on the ranks, beside torch's Adam in one process."""

import torch

from apex.contrib.optimizers.distributed_fused_adam import (
    DistributedFusedAdam,
)
from support.numerics import BF16, F16, F32
from support.replicas import (
    assert_near,
    assert_same_on_all_ranks,
    batches,
    loss_of,
    models,
    snapshot,
)

# With so large an eps the update follows the gradient's size, so a wrong scale would show.
SETTINGS = {"lr": 0.02, "eps": 0.05, "betas": (0.8, 0.9), "weight_decay": 0.1}
SMALL = {"bucket_cap_mb": 160 / 2**20}  # several buckets
REMAINDERS = {"store_params": False, "store_param_remainders": True, "param_sync_dtype": BF16}
SCALED = {"dtype": F16, "grad_sync_dtype": F32, "with_scaled_states": True}
CONTIGUOUS = {"contiguous_param_buffer": True, "contiguous_grad_buffer": True}


def two_groups(params):
    return [{"params": params[::2]}, {"params": params[1::2], "weight_decay": 0, "lr": 0.03}]


class Pair:
    """Our optimizer, beside torch's on float32 masters of a model that sees all the data."""

    def __init__(self, rank, model_dtype=F32, make=None, **options):
        self.rank = rank
        self.model, self.whole = models(rank, model_dtype, *filter(None, [make]))
        self.params = list(self.model.parameters())
        self.ours = DistributedFusedAdam(two_groups(self.params), **SETTINGS | SMALL | options)
        self.masters = [param.float() for param in snapshot(self.params)]
        adam = torch.optim.AdamW if options.get("adam_w_mode", True) else torch.optim.Adam
        self.theirs = adam(two_groups(self.masters), **SETTINGS)
        self.factor = 1 if options.get("average_grad_sync", True) else rank.size

    def backward(self, *arguments, scale=1):
        (x,) = batches(self.rank, 1)
        (scale * loss_of(self.model(self.rank.share(x), *arguments))).backward()
        (self.factor * loss_of(self.whole(x, *arguments))).backward()

    def step_theirs(self):
        for master, param in zip(self.masters, self.whole.parameters(), strict=True):
            master.grad = torch.zeros_like(master) if param.grad is None else param.grad.float()
        self.theirs.step()
        for master, param in zip(self.masters, self.whole.parameters(), strict=True):
            param.detach().copy_(master)

    def step(self):
        self.ours.step()
        self.step_theirs()
        self.zero_grad()

    def zero_grad(self):
        self.ours.zero_grad()
        self.whole.zero_grad()

    def train(self, steps=3, precision=None):
        for _ in range(steps):
            self.backward()
            self.step()
        self.check(precision)

    def check(self, precision=None):
        assert_near(self.params, list(self.whole.parameters()), precision)
        assert_same_on_all_ranks(self.rank, self.params)
