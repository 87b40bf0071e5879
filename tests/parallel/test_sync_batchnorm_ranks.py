"""`SyncBatchNorm` on real process groups, against one process with the joined data."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex import amp
from apex.parallel import (
    DistributedDataParallel,
    SyncBatchNorm,
    convert_syncbn_model,
    create_syncbn_process_group,
)
from apexjit.runtime import forced_backend
from support.channels import away_from_the_kink, by_channel, channels_last, leaves, parameters
from support.numerics import BF16, F16, F32, F64, assert_matches
from support.ranks import EVERY_WORLD, KERNEL_PAIRS, PAIRS, THREE, TWO, on_ranks

WITH_KERNELS = list(dict.fromkeys([*EVERY_WORLD, *KERNEL_PAIRS]))
BATCHES = {"even": (2, 2, 2), "uneven": (5, 1, 3), "one empty": (3, 0, 2)}


def pair_of_layers(device, **options):
    layer = SyncBatchNorm(5, **options).to(device)
    layer.weight.data, layer.bias.data = parameters(5, device, F32)
    reference = nn.BatchNorm1d(5, momentum=layer.momentum).to(device, F64)
    reference.load_state_dict(layer.state_dict())
    return layer, reference


def summed(tensor):
    total = tensor.clone()
    dist.all_reduce(total)
    return total


def compare(rank, layer, reference, sizes, dtype=F32, arranged=torch.clone, length=4):
    def ours(tensor):
        return tensor.split(sizes[: rank.size])[rank.index]

    whole = torch.randn(3, sum(sizes[: rank.size]), 5, length).to(rank.device, dtype) + 1
    x, z = leaves([arranged(ours(tensor)) for tensor in whole[:2]])
    wide_x, wide_z = leaves(whole[:2], F64)
    expected = reference(wide_x) + wide_z
    grad = away_from_the_kink(whole[2] - 1, expected)
    expected.relu().backward(grad.double())
    y = layer(x, z).relu_()  # a second ReLU changes nothing, but models do write in place
    y.backward(ours(grad))

    assert y.dtype == dtype
    for got, want in (y, expected.relu()), (x.grad, wide_x.grad), (z.grad, wide_z.grad):
        assert_matches(got, ours(want))
    for got, want in zip(layer.parameters(), reference.parameters(), strict=True):
        assert_matches(summed(got.grad), want.grad)
    for got, want in zip(layer.buffers(), reference.buffers(), strict=True):
        assert_matches(got, want, F32)


@on_ranks(worlds=WITH_KERNELS)
@pytest.mark.parametrize("batches", BATCHES)
@pytest.mark.parametrize(
    ("dtype", "arranged"), [(F32, torch.clone), (F32, channels_last), (BF16, channels_last)]
)
def test_equals_one_process(rank, batches, dtype, arranged):
    layer, reference = pair_of_layers(rank.device, fuse_relu=True)
    compare(rank, layer, reference, BATCHES[batches], dtype, arranged)
    if batches != "one empty":  # an empty rank takes the twin, which rounds differently
        assert all(
            other.equal(layer.running_var.cpu()) for other in rank.gather(layer.running_var.cpu())
        )


@on_ranks(worlds=PAIRS)
def test_one_value_on_each_rank_with_a_cumulative_average(rank):
    layers = pair_of_layers(rank.device, fuse_relu=True, momentum=None)
    for sizes in [(1, 4)] * 3 + [(4, 1)]:  # the third call is replayed
        compare(rank, *layers, sizes, length=1)


@on_ranks(worlds=KERNEL_PAIRS)
def test_ranks_may_take_different_paths(rank):
    with forced_backend("torch" if rank.index else "triton"):
        compare(rank, *pair_of_layers(rank.device, fuse_relu=True), BATCHES["uneven"])


@on_ranks(worlds=PAIRS)
def test_images_of_different_sizes_and_a_large_mean(rank):
    images = [torch.randn(1, 5, side, side).to(rank.device) + 1e4 for side in (9, 16)]
    layer = SyncBatchNorm(5, momentum=1.0).to(rank.device)
    layer(images[rank.index])
    joined = torch.cat([by_channel(image) for image in images], 1)
    assert_matches(layer.running_mean, joined.mean(1))
    torch.testing.assert_close(layer.running_var.double(), joined.var(1), rtol=1e-3, atol=0)


@on_ranks(worlds=[TWO])
def test_counts_are_exact_above_sixteen_million(rank):
    x = torch.full((2**24 + 1 - rank.index, 1), 1.0 - 2 * rank.index, device=rank.device)
    layer = SyncBatchNorm(1, momentum=1.0).to(rank.device)
    with torch.no_grad():
        layer(x)
    assert layer.running_mean.item() == pytest.approx(1 / (2**25 + 1), rel=1e-5, abs=0)


@on_ranks(worlds=PAIRS)
@pytest.mark.parametrize("values", [0, 1])
def test_too_few_values_in_all_leave_the_variance_alone(rank, values):
    layer = SyncBatchNorm(5, momentum=0.5).to(rank.device)
    y = layer(torch.full((values * rank.index, 5), 4.0, device=rank.device))
    assert y.eq(0).all()
    assert layer.running_mean.eq(2 * values).all()
    assert layer.running_var.eq(1).all()


@on_ranks(worlds=PAIRS)
def test_an_empty_rank_need_not_ask_for_its_gradient(rank):
    x, grad = torch.randn(2, 4 * rank.index, 5, device=rank.device)
    layer, reference = pair_of_layers(rank.device)
    layer(x.requires_grad_(rank.index == 1)).backward(grad)
    if rank.index:
        (wide,) = leaves([x], F64)
        reference(wide).backward(grad.double())
        assert_matches(x.grad, wide.grad)


@on_ranks(worlds=PAIRS)
@pytest.mark.parametrize("tracking", [True, False])
def test_one_collective_each_way_and_none_in_evaluation(rank, tracking):
    def collectives():
        return dist.group.WORLD._get_sequence_number_for_group() - start

    layer = SyncBatchNorm(5, momentum=None, track_running_stats=tracking).to(rank.device)
    x = torch.randn(4, 5, device=rank.device, requires_grad=True)
    start = dist.group.WORLD._get_sequence_number_for_group()
    y = layer(x)
    assert collectives() == 1
    y.sum().backward()
    assert collectives() == 2
    layer.eval()(x).sum().backward()
    assert collectives() == 2


@pytest.mark.gpu
@on_ranks(worlds=KERNEL_PAIRS)
def test_the_host_never_waits(rank):
    layer = SyncBatchNorm(5, momentum=None).cuda()
    x = torch.randn(4 * rank.index, 5, device="cuda", requires_grad=True)
    layer(x).sum().backward()  # compiles
    # gloo itself waits, to copy through the host.
    with mock.patch("apexjit.ops.channel_norm.dist", get_world_size=dist.get_world_size):
        torch.cuda.set_sync_debug_mode("error")
        try:
            layer(x).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert layer.num_batches_tracked == 2


@on_ranks
def test_second_derivatives(rank):
    def penalty_gradients(layer, x):
        (slope,) = torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, layer.weight])

    def ours(tensor):
        return tensor.tensor_split([3, 3][: rank.size - 1])[rank.index]

    layer, reference = pair_of_layers(rank.device)
    x = torch.randn(6, 5, 4).to(rank.device)
    dx, dweight = penalty_gradients(layer, *leaves([ours(x)]))
    wide_dx, wide_dweight = penalty_gradients(reference, *leaves([x], F64))
    assert_matches(dx, ours(wide_dx))
    assert_matches(summed(dweight), wide_dweight)


@on_ranks(worlds=[TWO])  # torch's traceable all-gather crashes on CUDA tensors under gloo
def test_a_compiled_rank_works_with_an_eager_one(rank):
    layer, reference = pair_of_layers(rank.device, fuse_relu=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    compare(rank, layer if rank.index else compiled, reference, BATCHES["uneven"])


@on_ranks(worlds=[THREE])
def test_subgroups(rank):
    x = torch.randn(6, 5)

    def mean_over(group):
        layer = copy.deepcopy(convert_syncbn_model(nn.BatchNorm1d(5, momentum=1.0), group))
        layer(rank.share(x))
        return layer.running_mean

    for size, rows in (0, x), (1, rank.share(x)), (3, x):
        assert_matches(mean_over(create_syncbn_process_group(size)), rows.mean(0))
    pair = dist.new_group([1, 2])
    if rank.index:
        assert_matches(mean_over(pair), x[2:].mean(0))
    else:
        with pytest.raises(ValueError, match="not a member"):
            mean_over(pair)
    with pytest.raises(ValueError, match="divisor of the world size, 3"):
        create_syncbn_process_group(2)


@on_ranks
@pytest.mark.parametrize(
    ("level", "dtype"), [(None, F32), (None, BF16), ("O0", F32), ("O1", F16), ("O2", BF16)]
)
def test_training_equals_one_process(rank, level, dtype):
    def trained(model, wrap, part):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        options = {"half_dtype": dtype, "loss_scale": 128.0} if level != "O0" else {}
        try:
            amp.initialize(model, optimizer, bool(level), level or "O0", verbosity=0, **options)
            wrapped = wrap(model)
            for x, target in batches:
                optimizer.zero_grad()
                loss = (wrapped(part(x)).float() - part(target)).square().mean()
                with amp.scale_loss(loss, optimizer) as scaled:
                    scaled.backward()
                optimizer.step()
            return torch.cat([values.flatten().double() for values in model.state_dict().values()])
        finally:
            amp._amp_state.reset()

    stored = F32 if level else dtype
    layers = nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8)
    model = nn.Sequential(*layers).to(rank.device, stored)
    batches = torch.randn(3, 2, 12, 8).to(rank.device, stored)
    ours = trained(convert_syncbn_model(copy.deepcopy(model)), DistributedDataParallel, rank.share)
    apart = trained(copy.deepcopy(model), DistributedDataParallel, rank.share)
    expected = trained(model.float(), lambda model: model, torch.Tensor.float)
    assert_matches(ours, expected, dtype)
    if rank.size > 1:  # the comparison is fine enough to notice statistics that are not shared
        with pytest.raises(AssertionError):
            assert_matches(apart, expected, dtype)
