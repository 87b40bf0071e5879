"""DistributedFusedAdam's checkpoints lose nothing, at any world size."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

from apex.contrib.optimizers.distributed_fused_adam import (
    DistributedFusedAdam,
    _multi_tensor_copy,
)
from support.numerics import BF16, F16, F32
from support.ranks import PAIRS, THREE, TWO, on_ranks, run
from support.sharded import CONTIGUOUS, REMAINDERS, SCALED, Pair


def through_a_file(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last)
        self.empty = nn.Parameter(torch.zeros(0, 2))
        self.scalar = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        x = x.view(-1, 3, 2, 2).to(self.scalar.dtype)
        return self.conv(x) * self.scalar + self.empty.sum()


@on_ranks(worlds=PAIRS)
@pytest.mark.parametrize(
    ("dtype", "options", "format"),
    [
        (F32, CONTIGUOUS, {}),
        (F32, {"capturable": True}, {"state_dict_format": 1, "gather_on_root": False}),
        (BF16, {}, {}),
        (BF16, REMAINDERS, {}),
        (F32, {"store_params": False}, {}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(rank, dtype, options, format):
    unbroken, resumed = (Pair(rank, dtype, Awkward, **options) for _ in range(2))
    unbroken.train(2)
    unbroken.ours.param_groups[0]["lr"] = 0.05
    saved = through_a_file(unbroken.ours.state_dict(**format))
    untouched = copy.deepcopy(saved)
    resumed.ours.load_state_dict(saved)
    resumed.model.load_state_dict(unbroken.model.state_dict())
    for pair in unbroken, resumed:
        torch.manual_seed(1)
        pair.backward()
        pair.step()
    torch.testing.assert_close(resumed.params, unbroken.params, rtol=0, atol=0)
    torch.testing.assert_close(saved, untouched)
    assert resumed.model.conv.weight.is_contiguous(memory_format=torch.channels_last)


@on_ranks(worlds=[TWO])
@pytest.mark.parametrize("options", [SCALED, {"dtype": F16}])
def test_loading_the_model_last_keeps_16_bit_masters(rank, options):
    param = nn.Parameter(torch.randn(4000).to(BF16))
    optimizer = DistributedFusedAdam([param], lr=0.01, param_sync_dtype=BF16, **options)
    param.sum().backward()
    optimizer.step()
    saved = optimizer.state_dict()["state"]
    param.detach().copy_(param.detach().clone())
    torch.testing.assert_close(optimizer.state_dict()["state"], saved, rtol=0, atol=0)


@on_ranks(worlds=[TWO])
def test_saving_while_other_weights_are_swapped_in_costs_the_masters_nothing(rank):
    param = nn.Parameter(torch.ones(40, dtype=BF16))
    optimizer = DistributedFusedAdam([param], lr=2**-11)
    for _ in range(16):
        optimizer.zero_grad()
        param.sum().backward()
        optimizer.step()
        trained = param.detach().clone()
        param.detach().fill_(5)
        assert (optimizer.state_dict()["state"][0]["param"] == 5).all()
        param.detach().copy_(trained)
    assert (param == 1 - 2**-7).all()


@pytest.mark.parametrize("format", [1, 2])
def test_a_checkpoint_loads_at_another_world_size(format):
    def begin(rank):
        pair = Pair(rank, make=Awkward)
        pair.train(2)
        ours = pair.ours.state_dict(state_dict_format=format)
        return ours, pair.theirs.state_dict(), pair.masters

    def resume(rank, ours, theirs, masters):
        pair = Pair(rank, make=Awkward)
        for params in pair.params, pair.whole.parameters(), pair.masters:
            _multi_tensor_copy(masters, list(params))
        pair.ours.load_state_dict(ours)
        pair.theirs.load_state_dict(theirs)
        pair.train(2)

    (ours, theirs, masters), (second_ranks, *_), _ = run(THREE, begin)
    if format == 1:
        assert (second_ranks, len(ours["gathered_states"])) == (None, 3)
    else:
        torch.testing.assert_close(second_ranks, ours, rtol=0, atol=0)
        assert (ours["format"], set(ours["state"])) == (2, {"step", 0, 1, 2, 3})
        assert set(ours["state"][0]) == {"param", "exp_avg", "exp_avg_sq"}
    run(TWO, resume, ours=through_a_file(ours), theirs=theirs, masters=masters)


@on_ranks(worlds=[TWO])
def test_a_checkpoint_that_does_not_fit_changes_nothing(rank):
    pair = Pair(rank)
    pair.train(1)
    wrong_shape = pair.ours.state_dict()
    wrong_shape["state"][9]["exp_avg"] = torch.zeros(3)
    wrong_shape["param_groups"][0]["lr"] = 5
    for saved, complaint in (
        (wrong_shape, r"Parameter 9 has shape \[1\]"),
        (Pair(rank, make=Awkward).ours.state_dict(), "has 4 parameters, not 10"),
        (None, "Every rank needs"),
        (pair.theirs.state_dict(), "not a DistributedFusedAdam checkpoint"),
        ({"gathered_states": [torch.ones(9, dtype=torch.uint8)]}, "state_dict_format=2"),
    ):
        with pytest.raises(ValueError, match=complaint):
            pair.ours.load_state_dict(saved)
    pair.train(1)


@on_ranks(worlds=[TWO])
def test_format_1_saves_only_what_it_can_load(rank):
    optimizer = Pair(rank).ours
    optimizer.param_groups[0].update(lr=np.float64(0.25), betas=(np.float32(0.5), 0.9))
    optimizer.load_state_dict(optimizer.state_dict(state_dict_format=1, gather_on_root=False))
    assert [optimizer.param_groups[0][key] for key in ("lr", "betas")] == [0.25, (0.5, 0.9)]
    optimizer.param_groups[0]["activation"] = nn.ReLU()
    with pytest.raises(ValueError, match="state_dict_format=2"):
        optimizer.state_dict(state_dict_format=1)
