"""DistributedFusedAdam follows torch's Adam in one process on the joined data."""

import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex.contrib.optimizers.distributed_fused_adam import (
    DistributedFusedAdam,
    _multi_tensor_copy,
)
from apexjit.distributed import sharding
from support.numerics import BF16, F16, F32
from support.ranks import KERNEL_PAIRS, NCCL, PAIRS, THREE, TWO, World, on_ranks
from support.replicas import (
    WIDTH,
    assert_near,
    batches,
    gradients,
    loss_of,
    models,
    snapshot,
)
from support.sharded import CONTIGUOUS, REMAINDERS, SCALED, Pair


def whole_norm(params):
    return torch.cat([param.grad.flatten() for param in params]).norm()


@on_ranks
@pytest.mark.parametrize(
    ("model_dtype", "options", "precision"),
    [
        (F32, {}, F32),
        (F32, {"adam_w_mode": False, "average_grad_sync": False, "bucket_cap_mb": 100}, F32),
        (F32, {"overlap_grad_sync": False, "store_params": False, "pipeline_size": 1}, F32),
        (F32, {"overlap_param_sync": True, "nccl_ub": True, "capturable": True}, F32),
        (F32, CONTIGUOUS, F32),
        (F32, {"grad_sync_dtype": F16}, F16),
        (F32, {"param_sync_dtype": BF16, **CONTIGUOUS}, BF16),
        (BF16, {}, BF16),
        (BF16, {"dtype": BF16, **CONTIGUOUS}, BF16),
        (BF16, REMAINDERS, BF16),
        (BF16, SCALED | {"dtype": BF16}, BF16),
        (F16, SCALED, F16),
    ],
)
def test_training(rank, model_dtype, options, precision):
    pair = Pair(rank, model_dtype, **options)
    pair.train(4, precision)
    saved = pair.ours.state_dict()["state"]
    order = [*pair.masters[::2], *pair.masters[1::2]]
    averages = [pair.theirs.state[master]["exp_avg"] for master in order]
    joined = torch.cat([saved[i]["exp_avg"].flatten() for i in range(10)])
    assert_near([joined], [torch.cat([average.flatten() for average in averages])], precision)
    assert saved["step"] == 4


@on_ranks(worlds=KERNEL_PAIRS)
@pytest.mark.parametrize(("dtype", "options"), [(F32, {"capturable": True}), (BF16, REMAINDERS)])
def test_training_on_the_kernels(rank, dtype, options):
    Pair(rank, dtype, bucket_cap_mb=1, **options).train(2)


@on_ranks
@pytest.mark.parametrize("options", [{"param_sync_dtype": BF16}, REMAINDERS])
def test_updates_too_small_for_bfloat16_add_up(rank, options):
    param = nn.Parameter(torch.ones(40, dtype=BF16, device=rank.device))
    optimizer = DistributedFusedAdam([param], lr=2**-11, **options)
    for _ in range(16):
        optimizer.zero_grad()
        param.sum().backward()
        optimizer.step()
    assert (param == 1 - 2**-7).all()
    assert_near([optimizer.state_dict()["state"][0]["param"]], [param], F32)


@on_ranks(worlds=PAIRS)
def test_scaled_states_hold_what_float16_cannot(rank):
    param = nn.Parameter(torch.ones(40, device=rank.device))
    optimizer = DistributedFusedAdam([param], **SCALED)
    (param * 1e-6).sum().backward()
    optimizer.step()
    saved = optimizer.state_dict()["state"][0]["exp_avg_sq"]
    assert_near([saved], [torch.full((40,), 1e-15)], F16)
    assert (saved.dtype, optimizer.state["buckets"][0].exp_avg_sq_shard.dtype) == (F32, F16)


@on_ranks
def test_each_rank_holds_its_share_of_state_and_gradients(rank):
    model = nn.Sequential(nn.Linear(WIDTH, 500), nn.Linear(500, 60)).to(rank.device)
    optimizer = DistributedFusedAdam(model.parameters(), bucket_cap_mb=0.05)
    model(*batches(rank, 1)).sum().backward()
    assert gradients(model) == [None] * 4
    optimizer.step()
    held = [
        (state.params_shard, state.exp_avg_shard, state.exp_avg_sq_shard, state.bucket.grad_shard)
        for state in optimizer.state["buckets"]
    ]
    share = sum(param.nbytes for param in model.parameters()) / rank.size
    for shards in zip(*held, strict=True):
        assert share <= sum(shard.untyped_storage().nbytes() for shard in shards) < 1.01 * share


@on_ranks
def test_construction_broadcasts_and_masters_wait_for_the_first_use(rank):
    param = nn.Parameter(torch.full((3,), rank.index + 1.0, device=rank.device))
    optimizer = DistributedFusedAdam([param], lr=0)
    assert param.tolist() == [1] * 3
    nn.init.constant_(param, 9)
    optimizer.step()
    assert param.tolist() == [9] * 3
    assert optimizer.parameter(0, 0) is param
    for fragment in optimizer.state["buckets"][0].fragments:
        assert optimizer.parameter(fragment) is param


@on_ranks(worlds=PAIRS)
@pytest.mark.parametrize("options", [{}, CONTIGUOUS, SCALED])
def test_weights_loaded_into_the_model_replace_their_masters(rank, options):
    pair = Pair(rank, F32, **options)
    pair.train(1, F16)
    pair.whole.load_state_dict(loaded := models(rank)[0].state_dict())
    pair.model.load_state_dict(loaded)
    _multi_tensor_copy(list(pair.whole.parameters()), pair.masters)
    pair.train(1, F16)


@on_ranks(worlds=PAIRS)
def test_buckets_leave_during_backward(rank):
    pair = Pair(rank)
    pair.train(1)
    with mock.patch.object(
        sharding, "start_reduce_scatter", wraps=sharding.start_reduce_scatter
    ) as spy:
        sent = []
        pair.model.stem.bias.register_hook(lambda _: sent.append(spy.call_count))
        pair.backward()
        pair.step()
    assert (sent, spy.call_count) == ([3], 4)


@on_ranks
@pytest.mark.parametrize("options", [{}, CONTIGUOUS])
@pytest.mark.parametrize("greedy", [None, False, True])
@pytest.mark.parametrize("last_is_synced", [False, True])
def test_accumulation(rank, options, greedy, last_is_synced):
    pair = Pair(rank, **options)
    for _ in range(2):
        with nullcontext() if greedy is None else pair.ours.no_sync(greedy_grad_copy=greedy):
            pair.backward([0])
            pair.backward([1])
        assert (pair.model.stem.weight.grad is not None) == (greedy is False)
        if last_is_synced:
            pair.backward([1, 2])
        pair.step()
    pair.check()


@on_ranks
@pytest.mark.parametrize("options", [{}, CONTIGUOUS, {"overlap_grad_sync": False}])
def test_ranks_may_disagree_on_which_parameters_they_use(rank, options):
    pair = Pair(rank, **options)
    for plan in ([0], [1], [2]), ([0, 1, 2], [1], [0]), (None, [2], [2]):
        (x,) = batches(rank, 1)
        if plan[rank.index]:  # or it skips backward altogether
            loss_of(pair.model(rank.share(x), plan[rank.index])).backward()
        for share, branches in zip(x.tensor_split(rank.size), plan, strict=False):
            if branches:
                (loss_of(pair.whole(share, branches)) / rank.size).backward()
        pair.step()
    pair.check()


@on_ranks(worlds=[TWO])
def test_a_thawed_layer_may_be_used_by_some_ranks_only(rank):
    pair = Pair(rank, bucket_cap_mb=0)
    pair.ours.init_params()
    pair.model.branches[2].requires_grad_(False)
    pair.backward([0])
    pair.step()
    pair.model.requires_grad_()
    (x,), plan = batches(rank, 1), ([0, 1, 2], [0, 1])
    loss_of(pair.model(rank.share(x), plan[rank.index])).backward()
    assert gradients(pair.model) == [None] * 10
    for share, branches in zip(x.chunk(2), plan, strict=True):
        (loss_of(pair.whole(share, branches)) / 2).backward()
    pair.step()
    pair.check()


@on_ranks(worlds=PAIRS)
@pytest.mark.parametrize("options", [{}, CONTIGUOUS])
def test_checkpointed_layers_with_shared_weights(rank, options):
    class Repeated(nn.Linear):
        def forward(self, x, times):
            x = x.clone().requires_grad_()
            for _ in range(times):
                x = checkpoint(super().forward, x, use_reentrant=True)
            return x

    pair = Pair(rank, make=lambda: Repeated(WIDTH, WIDTH), **options)
    for times in 1, 3, 2:
        pair.backward(times)
        pair.step()
    pair.check()


@on_ranks(worlds=PAIRS)
def test_gradients_set_by_hand_or_written_to_the_buffer(rank):
    first, second = (nn.Parameter(torch.zeros(5, device=rank.device)) for _ in range(2))
    optimizer = DistributedFusedAdam([first, second], **CONTIGUOUS)
    optimizer.zero_grad(set_to_none=True)
    optimizer.grad_buffer_view(first).data.add_(1)
    first.sum().backward()
    assert optimizer.grad_norm().item() == pytest.approx(2 * 5**0.5)
    optimizer.zero_grad()
    assert first.grad.data_ptr() == optimizer.grad_buffer_view(first).data_ptr()
    first.sum().backward()
    optimizer.grad_buffer_view(second).fill_(4 * rank.index)
    assert optimizer.grad_norm(second).item() == pytest.approx(2 * 5**0.5)
    first.grad = torch.full_like(first, 2)
    assert optimizer.grad_norm(first).item() == pytest.approx(3 * 5**0.5)
    optimizer.step()
    assert first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


@on_ranks(worlds=PAIRS)
def test_a_group_added_later_is_trained(rank):
    first, late = (nn.Parameter(torch.full((5,), rank.index + 0.0).to(rank.device)) for _ in "ab")
    optimizer = DistributedFusedAdam([first], lr=1, betas=(0, 0), **CONTIGUOUS)
    first.sum().backward()
    optimizer.step()
    optimizer.add_param_group({"params": [late], "lr": 3})
    optimizer.zero_grad()
    (first + late).sum().backward()
    optimizer.step()
    assert (first.tolist(), late.tolist()) == ([-2] * 5, [-3] * 5)


@on_ranks(worlds=[World(4)])
def test_state_may_be_sharded_in_one_direction_and_repeated_in_the_other(rank):
    sharers, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    replicas, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    with pytest.raises(RuntimeError, match="must multiply"):
        Pair(rank, distributed_process_group=sharers)
    pair = Pair(rank, distributed_process_group=sharers, redundant_process_group=replicas)
    pair.train()
    pair.backward()
    assert_near([pair.ours.grad_norm()], [whole_norm(pair.whole.parameters())])


@on_ranks(worlds=[THREE])
def test_a_subgroup_trains_alone(rank):
    group = dist.new_group([1, 2])
    if rank.index:
        param = nn.Parameter(torch.full((5,), float(rank.index)))
        optimizer = DistributedFusedAdam([param], lr=1, eps=1.5, process_group=group)
        (param * rank.index).sum().backward()
        optimizer.step()
        assert param.tolist() == pytest.approx([0.5] * 5)


@on_ranks
def test_norms_of_different_subsets_and_clipping(rank):
    pair = Pair(rank)
    for _ in range(2):
        pair.backward()
        for part in "head", "stem", "":
            ours, theirs = (m.get_submodule(part).parameters() for m in (pair.model, pair.whole))
            assert_near([pair.ours.grad_norm(ours)], [whole_norm(theirs)])
    norm = nn.utils.clip_grad_norm_(pair.whole.parameters(), 0.1)
    assert_near([pair.ours.clip_grad_norm(0.1)], [norm])
    assert pair.ours.grad_norm(force=True).item() == pytest.approx(0.1, rel=1e-4)
    pair.step()
    pair.train(1)  # with no factor left over


@on_ranks
@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("clip", [False, True])
def test_an_overflow_on_one_rank_skips_the_step_on_all(rank, capturable, clip):
    warnings.simplefilter("ignore", FutureWarning)  # about the `grad_scaler` argument
    pair = Pair(rank, capturable=capturable)
    scaler = torch.amp.GradScaler(rank.device.type, init_scale=1024)
    for overflows in True, False, True, False:
        scale = scaler.scale(torch.ones((), device=rank.device))
        pair.backward(scale=torch.inf if overflows and rank.index == 0 else scale)
        if clip:
            pair.ours.grad_norm(pair.params[:1])
            found = pair.ours.unscale_grads(grad_scaler=scaler)
            assert found == {rank.device: overflows}
            pair.ours.clip_grad_norm(0.1)
            nn.utils.clip_grad_norm_(pair.whole.parameters(), 0.1)
        scaler.step(pair.ours)
        scaler.update()
        if not overflows:
            pair.step_theirs()
        pair.zero_grad()
        pair.check()
    assert (int(pair.ours.state["step"]), scaler.get_scale()) == (2, 256)


@on_ranks(worlds=[TWO])
def test_other_ways_to_unscale(rank):
    warnings.simplefilter("ignore", FutureWarning)
    pair, scaler = Pair(rank), torch.amp.GradScaler("cpu", init_scale=64)
    pair.backward(scale=8)
    pair.ours.unscale_grads(inv_scale=torch.tensor([1 / 8]))
    pair.step()
    with mock.patch.object(scaler, "_unscale_grads_", pair.ours.unscale_grads):
        pair.backward(scale=scaler.scale(torch.ones(())))
        scaler.unscale_(pair.ours)
    scaler.step(pair.ours)
    scaler.update()
    pair.step_theirs()
    pair.zero_grad()
    pair.check()
    pair.backward(scale=scaler.scale(torch.ones(())))
    scaler.unscale_(pair.ours)  # which finds no gradients
    with pytest.raises(RuntimeError, match=r"unscale_grads\(grad_scaler=scaler\)"):
        scaler.step(pair.ours)


@on_ranks(worlds=NCCL)
def test_a_cuda_graph_holds_backward_clipping_and_step(rank):
    pair, (x,) = Pair(rank, capturable=True), batches(rank, 1)

    def iteration():
        pair.ours.zero_grad()
        loss_of(pair.model(x)).backward()
        pair.ours.clip_grad_norm(0.1)
        pair.ours.step()

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        iteration()
        iteration()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        iteration()
    graph.replay()
    graph.replay()
    for _ in range(4):
        pair.whole.zero_grad()
        loss_of(pair.whole(x)).backward()
        nn.utils.clip_grad_norm_(pair.whole.parameters(), 0.1)
        pair.step_theirs()
    pair.check()


@on_ranks(worlds=PAIRS)
def test_init_params_honours_its_dtypes_and_keeps_precise_masters(rank):
    first, second, third = (nn.Parameter(torch.randn(9).to(rank.device)) for _ in range(3))
    precise = first.detach().clone()
    optimizer = DistributedFusedAdam([first, second, third], lr=0, param_sync_dtype=BF16)
    optimizer.init_params(first)
    optimizer.init_params([first, second], param_sync_dtype=F32)
    optimizer.init_params_bucket([third], dtype=F16)
    before = snapshot([first.bfloat16().float(), second])
    optimizer.step()
    torch.testing.assert_close([first.detach(), second.detach()], before, rtol=0, atol=0)
    saved = optimizer.state_dict()["state"]
    assert torch.equal(saved[0]["param"], precise.cpu())
    assert saved[2]["exp_avg"].dtype is F16
    assert type(first).__torch_function__ is nn.Parameter.__torch_function__
