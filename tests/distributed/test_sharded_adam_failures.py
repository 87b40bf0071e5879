"""Misuse of DistributedFusedAdam, or a failing rank, gives an error and no wrong result."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed._tensor import distribute_tensor, init_device_mesh

from apex.contrib.optimizers.distributed_fused_adam import (
    DistributedFusedAdam,
    _disable_pre_forward_hook,
)
from apex.parallel import DistributedDataParallel
from apex.parallel.LARC import LARC
from support.numerics import F64
from support.ranks import TWO, on_ranks
from support.replicas import (
    batches,
    loss_of,
    models,
)
from support.sharded import REMAINDERS, SMALL, Pair, two_groups


@on_ranks(worlds=[TWO])
@pytest.mark.parametrize("wrapper", [DistributedDataParallel, nn.parallel.DistributedDataParallel])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_wrapper_that_would_count_gradients_twice_is_refused(rank, wrapper, overlap):
    model, _ = models(rank)
    wrapped = wrapper(model)
    optimizer = DistributedFusedAdam(model.parameters(), overlap_grad_sync=overlap, **SMALL)
    with pytest.raises(RuntimeError, match="do not wrap the model"):
        for x in batches(rank, 2):
            optimizer.zero_grad()
            loss_of(wrapped(x)).backward()


@on_ranks(worlds=[TWO])
def test_a_newer_optimizer_gets_the_gradients_while_the_older_lives(rank):
    pair = Pair(rank)
    pair.train(1)
    older, pair.ours = pair.ours, DistributedFusedAdam(two_groups(pair.params))
    pair.ours.load_state_dict(older.state_dict())
    pair.train(2)
    with pytest.raises(RuntimeError, match="newer DistributedFusedAdam"):
        older.step()


@on_ranks(worlds=[TWO])
def test_parameters_that_the_buckets_would_spoil_are_refused(rank):
    sharded = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)))
    pair = Pair(rank)
    for param, complaint in (
        (torch.ones(3, dtype=torch.complex64), "torch.complex64"),
        (torch.arange(3), "torch.int64"),
        (sharded, "Use FusedAdam"),
    ):
        with pytest.raises(RuntimeError, match=complaint):
            pair.ours.add_param_group({"params": [param]})
    pair.train(1)


@on_ranks(worlds=[TWO])
def test_ranks_that_place_parameters_differently_are_told_so(rank):
    pair = Pair(rank)
    pair.ours.init_params(pair.model.branches[rank.index].parameters())
    with pytest.raises(RuntimeError, match="optimizer's buckets of rank 1"):
        pair.backward()


@on_ranks(worlds=[TWO])
def test_training_goes_on_after_backward_raised_everywhere(rank):
    pair = Pair(rank)
    pair.train(1)
    with pair.model.stem.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        pair.backward()
    pair.zero_grad()
    pair.train(2)


@on_ranks(worlds=[TWO])
def test_a_dead_rank_is_an_error_on_the_other(rank):
    pair = Pair(rank)
    pair.train(1)
    if rank.index == 1:
        rank.die()
    with pytest.raises(RuntimeError):
        pair.backward()
    rank.die()


@on_ranks(worlds=[TWO])
def test_bad_calls(rank):
    for options, complaint in (
        ({"amsgrad": True}, "(?i)amsgrad"),
        ({"dtype": F64}, "float64 is not supported"),
        ({"store_param_remainders": True}, "needs store_params=False"),
        ({"with_scaled_states": True}, "16 bits"),
        ({"capturable": True, **REMAINDERS}, "capturable excludes"),
        ({"device": "meta"}, "parameters are on cpu"),
    ):
        with pytest.raises(RuntimeError, match=complaint):
            Pair(rank, **options)
    pair = Pair(rank)
    for call, complaint in (
        (lambda: pair.ours.grad_norm(norm_type=1), "only the L2 norm"),
        (lambda: pair.ours.grad_norm(pair.masters), "not in this optimizer"),
        (lambda: pair.ours.grad_buffer_view(pair.params[0]), "contiguous_grad_buffer=True"),
        (pair.ours.unscale_grads, "inv_scale or grad_scaler"),
    ):
        with (
            pytest.raises(RuntimeError, match=complaint),
            _disable_pre_forward_hook(pair.params[0]),
        ):
            call()
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(pair.ours)
    with pytest.raises(TypeError, match="whole gradients"):
        LARC(pair.ours)
