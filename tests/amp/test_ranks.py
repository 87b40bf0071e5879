import contextlib

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from apex import amp
from support.precision import INF, Sum, assert_same, backward, gradients, initialize, network, scale
from support.ranks import PAIRS, on_ranks


@contextlib.contextmanager
def own_amp():
    try:
        yield
    finally:
        amp._amp_state.reset()


@on_ranks(worlds=PAIRS)
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad])
def test_ranks_that_start_apart_get_the_same_masters(rank, kind):
    torch.manual_seed(rank.index)
    with own_amp():
        initialize(Sum())
        amp.load_state_dict(amp.state_dict())  # an earlier run's resuming says nothing of this one
        model, optimizer = initialize(network(rank.device), "O2", kind, lr=0.1, loss_scale=8)
        wrapped = DistributedDataParallel(model)
        backward(wrapped(torch.randn(6, 8, device=rank.device)).square().mean(), optimizer)
        optimizer.step()
        assert_same(*rank.gather([p.detach().cpu() for p in amp.master_params(optimizer)]))


@on_ranks(worlds=PAIRS)
def test_resuming_ranks_keep_the_masters_of_the_checkpoint(rank):
    with own_amp():
        model = network(rank.device)
        saved = model[0].weight.detach().clone()
        model, optimizer = initialize(model)
        amp.load_state_dict(amp.state_dict())
        wrapped = DistributedDataParallel(model)
        backward(wrapped(torch.randn(6, 8, device=rank.device)).mean(), optimizer)
        assert_same(model.state_dict()["0.weight"], saved)


@on_ranks(worlds=PAIRS)
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("bucket_views", [False, True])
@pytest.mark.parametrize("no_sync", [False, True])
def test_accumulated_gradients_and_overflows_are_shared(rank, level, bucket_views, no_sync):
    with own_amp():
        model, optimizer = initialize(Sum().to(rank.device), level)
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=bucket_views)
        for first in [0.125, 0.375], [0.125, 0.375], [INF, 0.125]:
            optimizer.zero_grad()
            with wrapped.no_sync() if no_sync else contextlib.nullcontext():
                backward(wrapped(first[rank.index]), optimizer)
            backward(wrapped(0.125), optimizer)
            assert INF in first or gradients(optimizer) == {0.375}
            optimizer.step()
        assert (model.weight[0], model.norm.weight[0], scale()) == (0.25, 0.25, 2**15)


@on_ranks(worlds=PAIRS)
def test_a_local_step_under_no_sync_sees_its_true_gradients(rank):
    with own_amp():
        model, optimizer = initialize(Sum().to(rank.device))
        wrapped = DistributedDataParallel(model)
        with wrapped.no_sync():
            backward(wrapped(0.25 * rank.index), optimizer)
        assert gradients(optimizer) == {0.25 * rank.index}


@on_ranks(worlds=PAIRS)
def test_an_optimizer_that_would_ignore_its_masters_is_refused(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = Sum().to(rank.device)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1)
    with own_amp(), pytest.raises(RuntimeError, match="ZeroRedundancyOptimizer cannot"):
        amp.initialize(model, optimizer, opt_level="O2")
