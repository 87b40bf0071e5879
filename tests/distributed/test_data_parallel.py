"""apex.parallel.DistributedDataParallel gives the gradients of one process on the joined data."""

import copy
import gc
import pickle
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex.parallel import DistributedDataParallel as DDP
from apex.parallel import SyncBatchNorm
from support.numerics import BF16, F16, F32, F64
from support.ranks import PAIRS, SHARED_GPU, THREE, TWO, on_ranks
from support.replicas import (
    WIDTH,
    Branches,
    assert_near,
    assert_same_on_all_ranks,
    batches,
    gradients,
    loss_of,
    models,
)

SMALL = {"message_size": 30}  # several buckets
each_timing = pytest.mark.parametrize(
    "options", [SMALL, {"delay_allreduce": True}], ids=["overlapped", "delayed"]
)


def check_passes(rank, ddp, whole, count=3, run=lambda model, x: model(x), factor=1):
    for x in batches(rank, count):
        ddp.zero_grad()
        whole.zero_grad()
        loss_of(run(ddp, rank.share(x))).backward()
        (factor * loss_of(run(whole, x))).backward()
        assert_near(gradients(ddp), gradients(whole))
    assert_same_on_all_ranks(rank, gradients(ddp))


def spy_on_all_reduce():
    return mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce)


@on_ranks
@each_timing
@pytest.mark.parametrize("dtype", [F32, BF16, F16, F64])
def test_every_dtype_is_averaged(rank, options, dtype):
    model, whole = models(rank, dtype)
    check_passes(rank, DDP(model, **options), whole)


@on_ranks(worlds=PAIRS)
def test_mixed_dtypes_and_memory_formats(rank):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last)
            self.linear = nn.Linear(5, 3, dtype=F64)
            self.phase = nn.Parameter(torch.randn(3, dtype=torch.complex64))
            self.scalar = nn.Parameter(torch.tensor(0.5))
            self.empty = nn.Parameter(torch.zeros(0, 3))
            self.count = nn.Parameter(torch.tensor([3]), requires_grad=False)

        def forward(self, x):
            x = self.linear(self.conv(x.view(-1, 3, 2, 2)).flatten(1).double()).float()
            return (x * self.phase).abs() * self.scalar + self.empty.sum()

    whole = Mixed().to(rank.device)
    ddp = DDP(copy.deepcopy(whole), **SMALL)
    for x in batches(rank, 2):
        loss_of(ddp(rank.share(x))).backward()
        loss_of(whole(x)).backward()
    torch.testing.assert_close(gradients(ddp), gradients(whole), rtol=1e-4, atol=1e-5)
    assert ddp.module.conv.weight.grad.is_contiguous(memory_format=torch.channels_last)


@on_ranks
def test_construction_broadcasts_parameters_but_not_buffers(rank):
    model = nn.BatchNorm1d(3).to(rank.device)
    for tensor in model.weight, model.running_mean:
        nn.init.constant_(tensor, rank.index + 5)
    ddp = DDP(model)
    assert model.weight.tolist() == [5] * 3
    assert model.running_mean.tolist() == [rank.index + 5] * 3
    assert list(ddp.state_dict()) == [f"module.{key}" for key in model.state_dict()]


@on_ranks
@pytest.mark.parametrize("average", [True, False])
@pytest.mark.parametrize("predivide", [1.0, 8.0])
def test_sums_and_predivision(rank, average, predivide):
    model, whole = models(rank)
    ddp = DDP(model, gradient_average=average, gradient_predivide_factor=predivide, **SMALL)
    check_passes(rank, ddp, whole, factor=1 if average else rank.size / predivide)


@on_ranks(worlds=PAIRS)
@pytest.mark.parametrize(
    "options", [{"allreduce_always_fp32": True}, {"gradient_predivide_factor": 2}]
)
def test_float16_sums_need_not_overflow(rank, options):
    ddp = DDP(nn.Linear(1, 1, bias=False).to(rank.device, F16), **options)
    ddp(torch.tensor([60000], dtype=F16, device=rank.device)).backward()
    assert ddp.module.weight.grad.tolist() == [[60000]]


@on_ranks
def test_buckets_leave_during_backward_unless_delayed(rank):
    for options, expected in (SMALL, 3), ({"delay_allreduce": True}, 0):
        ddp, x = DDP(models(rank)[0], **options), batches(rank, 1)[0]
        ddp(x).sum().backward()
        sent = []
        with spy_on_all_reduce() as spy:
            ddp.module.stem.bias.register_hook(lambda _, sent=sent: sent.append(spy.call_count))
            ddp(x).sum().backward()
        assert sent == [expected]  # all but the stem's own


@on_ranks
@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, [217]),
        ({"message_size": 80}, [86, 131]),
        ({"message_size": 1, "triggers": True}, [6, 211]),
        ({"message_size": 1, "delay_allreduce": True}, [217]),
        ({"allreduce_always_fp32": True, "dtype": BF16}, [217]),
    ],
)
def test_retained_buffers_hold_the_gradients(rank, options, sizes):
    model, whole = models(rank, options.pop("dtype", F32))
    if options.pop("triggers", False):
        options["allreduce_trigger_params"] = [model.head.weight]
    ddp = DDP(model, retain_allreduce_buffers=True, **options)
    check_passes(rank, ddp, whole)
    assert [len(buffer) for buffer in ddp.allreduce_buffers] == sizes
    for buffer in ddp.allreduce_buffers:
        buffer.fill_(7)
    assert all((grad == 7).all() for grad in gradients(ddp))


@on_ranks(worlds=PAIRS)
def test_buckets_take_the_communicators_in_turn(rank):
    model, whole = models(rank)
    groups = [dist.new_group(), dist.new_group()]
    ddp = DDP(model, num_allreduce_streams=2, allreduce_communicators=(groups, [0, 1]), **SMALL)
    with spy_on_all_reduce() as spy:
        check_passes(rank, ddp, whole, count=2)
    assert [call.kwargs["group"] for call in spy.call_args_list] == groups * 4


@on_ranks
@each_timing
@pytest.mark.parametrize("pause", [False, True])
def test_accumulation(rank, options, pause):
    model, whole = models(rank)
    ddp = DDP(model, **options)
    for step, x in enumerate(batches(rank, 4)):
        ddp.disable_allreduce() if pause and step % 2 == 0 else ddp.enable_allreduce()
        with spy_on_all_reduce() as spy:
            loss_of(ddp(rank.share(x), [step % 2])).backward()
        assert spy.called == (not pause or step % 2 == 1)
        loss_of(whole(x, [step % 2])).backward()
    assert_near(gradients(ddp), gradients(whole))


@on_ranks
@each_timing
def test_every_backward_is_reduced_however_forward_was_called(rank, options):
    model, whole = models(rank)
    ddp = DDP(model, **options)
    (x,) = batches(rank, 1)
    for forward in ddp, model:
        ours, theirs = loss_of(forward(rank.share(x))), loss_of(whole(x))
        for _ in range(2):
            ours.backward(retain_graph=True)
            theirs.backward(retain_graph=True)
            assert_near(gradients(ddp), gradients(whole))


@on_ranks
@each_timing
@pytest.mark.parametrize("retain", [False, True])
def test_ranks_may_disagree_on_which_parameters_they_use(rank, options, retain):
    model, whole = models(rank)
    ddp = DDP(model, retain_allreduce_buffers=retain, **options)
    plans = [[0], [0], [0]], [[0], [1], [0, 1]], [[2], [0, 1, 2], [1]], [[1], [1], [1]]
    for plan, x in zip(plans, batches(rank, 4), strict=True):
        ddp.zero_grad()
        whole.zero_grad()
        loss_of(ddp(rank.share(x), plan[rank.index])).backward()
        for share, branches in zip(x.tensor_split(rank.size), plan, strict=False):
            (loss_of(whole(share, branches)) / rank.size).backward()
        assert_near(gradients(ddp), gradients(whole))  # None where no rank had a gradient


@on_ranks(worlds=PAIRS)
@pytest.mark.parametrize("remedy", ["delay", "communicator"])
def test_ranks_may_disagree_beside_other_collectives_in_backward(rank, remedy):
    class Normalised(Branches):
        def __init__(self):
            super().__init__()
            self.stem.register_forward_hook(lambda _, __, output: self.norm(output))
            self.norm = SyncBatchNorm(7)

    model = Normalised().to(rank.device)
    options = {"allreduce_communicators": ([dist.new_group()], [None])}
    ddp = DDP(model, 1, **{"delay_allreduce": True} if remedy == "delay" else options)
    for x in batches(rank, 3):
        loss_of(ddp(rank.share(x), [rank.index])).backward()
    assert_same_on_all_ranks(rank, gradients(ddp))
    assert [branch.bias.grad is None for branch in model.branches] == [False, False, True]


@on_ranks(worlds=PAIRS)
def test_a_rank_that_uses_no_parameter_still_takes_part(rank):
    class Skippable(nn.Linear):
        def forward(self, x, skip):
            return {"output": x * 2 if skip else super().forward(x)}

    ddp = DDP(Skippable(1, 1).to(rank.device))
    for skipper in 0, 1:
        ddp.zero_grad()
        x = torch.ones(1, device=rank.device, requires_grad=True)
        ddp(x, rank.index == skipper)["output"].backward()
        assert ddp.module.bias.grad == 0.5


@on_ranks(worlds=PAIRS)
def test_a_gradient_penalty_is_reduced_once(rank):
    def penalised(model, x):
        output = model(x := x.clone().requires_grad_())
        with spy_on_all_reduce() as spy:
            (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        assert not spy.called
        return output + slope.square().sum(1, keepdim=True)

    model, whole = models(rank)
    ddp = DDP(model, gradient_average=False, **SMALL)
    check_passes(rank, ddp, whole, run=penalised, factor=rank.size)


@on_ranks
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("through_wrapper", [True, False])
def test_checkpointed_layers_with_shared_weights(rank, reentrant, through_wrapper):
    class Repeated(nn.Linear):
        def forward(self, x, times):
            x = x.clone().requires_grad_()
            for _ in range(times):
                x = checkpoint(super().forward, x, use_reentrant=reentrant)
            return x

    model, whole = models(rank, make=lambda: Repeated(WIDTH, WIDTH))
    ddp = DDP(model, gradient_average=False, **SMALL)  # reducing twice would show in a sum
    for times in 1, 3, 2:
        forward = ddp if through_wrapper else model
        check_passes(rank, forward, whole, 2, lambda m, x, n=times: m(x, n), factor=rank.size)


@on_ranks
@each_timing
def test_parameters_may_freeze_thaw_change_dtype_and_be_replaced(rank, options):
    model, whole = models(rank)
    for each in model, whole:
        each.stem.requires_grad_(False)
    ddp, head = DDP(model, **options), nn.Linear(5, 2).to(rank.device, F64)
    for change in (
        lambda m: None,
        lambda m: m.stem.requires_grad_(True),
        lambda m: m.head.requires_grad_(False),
        lambda m: m.double(),
        lambda m: setattr(m, "head", copy.deepcopy(head)),
    ):
        change(model)
        change(whole)
        check_passes(rank, ddp, whole, count=2)


@on_ranks(worlds=[TWO])
def test_replaced_parameters_are_found_behind_an_output_of_any_class(rank):
    class Boxed(Branches):
        def forward(self, x):
            return SimpleNamespace(logits=super().forward(x))

    model, whole = models(rank, make=Boxed)
    ddp = DDP(model)
    model.load_state_dict(copy.deepcopy(whole.state_dict()), assign=True)
    check_passes(rank, ddp, whole, run=lambda m, x: m(x).logits)


@on_ranks(worlds=[TWO])
def test_options_may_be_assigned_later(rank):
    model, whole = models(rank)
    check_passes(rank, ddp := DDP(model), whole)
    ddp.gradient_average, ddp.retain_allreduce_buffers = False, True
    check_passes(rank, ddp, whole, factor=rank.size)
    assert len(ddp.allreduce_buffers) == 1


@on_ranks(worlds=PAIRS)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_reduces_its_own_gradients(rank, duplicate):
    model, whole = models(rank)
    ddp = DDP(model, allreduce_trigger_params=[model.head.weight], gradient_average=False)
    check_passes(rank, ddp, whole, factor=rank.size)
    ddp.zero_grad()
    check_passes(rank, duplicate(ddp), whole, factor=rank.size)
    assert gradients(ddp) == [None] * 10


@on_ranks(worlds=PAIRS)
def test_the_module_is_free_once_the_wrapper_is_gone(rank):
    model = DDP(models(rank)[0]).module
    gc.collect()
    with spy_on_all_reduce() as spy:
        model(*batches(rank, 1)).sum().backward()
    assert not spy.called


@on_ranks(worlds=PAIRS)
def test_under_torch_compile(rank):
    model, whole = models(rank)
    check_passes(rank, torch.compile(DDP(model, **SMALL), backend="eager", fullgraph=True), whole)


@on_ranks(worlds=SHARED_GPU)
def test_gradients_from_other_streams_are_waited_for(rank):
    side = torch.cuda.Stream()

    class Forked(Branches):
        def forward(self, x):
            x = self.stem(x)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                slow = self.branches[1](x)
                slow.register_hook(lambda _: torch.cuda._sleep(20_000_000))
            torch.cuda.current_stream().wait_stream(side)
            return self.head(self.branches[0](x.detach()) + slow)

    model, whole = models(rank, make=Forked)
    check_passes(rank, DDP(model, message_size=60), whole)


@on_ranks
def test_training_goes_on_after_backward_raised_everywhere(rank):
    model, whole = models(rank)
    ddp = DDP(model, **SMALL)
    check_passes(rank, ddp, whole, count=1)
    with model.stem.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        ddp(*batches(rank, 1)).sum().backward()
    check_passes(rank, ddp, whole)


@on_ranks(worlds=[TWO])
def test_backward_raising_on_one_rank_does_not_pair_up_different_passes(rank):
    model, x = models(rank)[0], batches(rank, 1)[0]
    group = dist.new_group(timeout=timedelta(seconds=1))
    with mock.patch.object(dist.distributed_c10d._world, "_default_pg", group):
        ddp = DDP(model, message_size=1)
        ddp(x).sum().backward()
        if rank.index == 1:
            with model.stem.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
                ddp(x).sum().backward()
        with pytest.raises(RuntimeError):
            ddp(x).sum().backward()


@on_ranks(worlds=[TWO, THREE])
@each_timing
def test_a_dead_rank_is_an_error_on_the_others(rank, options):
    ddp, x = DDP(models(rank)[0], **options), batches(rank, 1)[0]
    ddp(x).sum().backward()
    dist.barrier()
    if rank.index == 1:
        rank.die()
    with pytest.raises(RuntimeError):
        ddp(x).sum().backward()
    rank.die()  # a third rank may be waiting for this one rather than for the dead one


@on_ranks(worlds=PAIRS)
def test_ranks_with_different_models_are_told_so(rank):
    with pytest.raises(RuntimeError, match="parameters of rank 1"):
        DDP(nn.Linear(2 + rank.index, 3 - rank.index, bias=False).to(rank.device))
    ddp = DDP(models(rank)[0])
    ddp.module.branches[rank.index].requires_grad_(False)
    with pytest.raises(RuntimeError, match="trainable parameters of rank 1"):
        ddp(*batches(rank, 1)).sum().backward()


@on_ranks(worlds=[TWO])
def test_sparse_gradients_are_refused_with_a_way_out(rank):
    ddp = DDP(nn.Embedding(4, 2, sparse=True))
    with pytest.raises(RuntimeError, match="sparse=False"):
        ddp(torch.tensor([1])).sum().backward()


@pytest.mark.parametrize(
    "options",
    [
        {"shared_param": True},
        {"delay_allreduce": True, "allreduce_trigger_params": []},
        {"delay_allreduce": True, "num_allreduce_streams": 2},
        {"num_allreduce_streams": 2, "allreduce_communicators": ([None], [None])},
        {"num_allreduce_streams": 0},
        {"gradient_predivide_factor": 0},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        DDP(nn.Linear(1, 1), **options)


def test_a_missing_process_group_is_named():
    with pytest.raises(RuntimeError, match="init_process_group"):
        DDP(nn.Linear(1, 1))
