"""Reducer, flat_dist_call and apex_C."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import apex_C
from apex.parallel import ReduceOp, Reducer
from apex.parallel.distributed import flat_dist_call, split_by_type, split_half_float_double
from support.numerics import BF16, F16, F32, F64
from support.ranks import THREE, TWO, on_ranks
from support.replicas import assert_near, batches, gradients, loss_of, models


def test_flatten_goes_in_logical_order_and_unflatten_gives_views(real_device):
    numbers = torch.arange(6.0, device=real_device)
    tensors = [numbers.view(2, 3).T, numbers[:0].view(0, 2), numbers[5]]
    flat = apex_C.flatten(tensors)
    assert flat.tolist() == [0, 3, 1, 4, 2, 5, 5]
    views = apex_C.unflatten(flat, tensors)
    torch.testing.assert_close(views, tensors)
    flat.zero_()
    assert isinstance(views, list)
    assert not any(view.any() for view in views)
    assert apex_C.flatten([numbers]).data_ptr() == numbers.data_ptr()


def test_splitting_by_type_loses_no_tensor(real_device):
    tensors = [torch.ones(1, dtype=dtype, device=real_device) for dtype in (F64, BF16, F16, F64)]
    buckets = split_by_type(tensors)
    assert list(buckets) == [tensor.type() for tensor in tensors[:3]]
    assert [len(bucket) for bucket in buckets.values()] == [2, 1, 1]
    order = [F16, F64, BF16] if real_device.type == "cuda" else [F64, BF16, F16]
    assert [bucket[0].dtype for bucket in split_half_float_double(tensors)] == order


@on_ranks
def test_flat_calls_average_or_broadcast_every_dtype(rank):
    def tensors(value):
        grid = torch.arange(6, device=rank.device).view(2, 3) + value
        return [grid.to(F32).T, grid.to(BF16), grid.to(F64)[:, ::2], nn.Parameter(grid.to(F32))]

    flat_dist_call(ours := tensors(2 * rank.index), dist.all_reduce)
    torch.testing.assert_close(ours, tensors(rank.size - 1))
    flat_dist_call(ours := tensors(rank.index), dist.broadcast, (rank.size - 1,))
    torch.testing.assert_close(ours, tensors(rank.size - 1))


@on_ranks(worlds=[THREE])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_subgroups_mean_is_over_its_own_size(rank, asynchronous):
    group, value = dist.new_group([1, 2]), torch.tensor([rank.index + 1.0])
    flat_dist_call([value], dist.all_reduce, (ReduceOp.SUM, group, asynchronous))
    assert value == (2.5 if rank.index else 1)


@on_ranks(worlds=[TWO])
def test_integers_are_not_averaged(rank):
    with pytest.raises(RuntimeError, match="cannot hold a mean"):
        flat_dist_call([count := torch.tensor([3])], dist.all_reduce)
    assert count == 3


@on_ranks
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_reducer_averages_a_modules_gradients_when_told(rank, dtype):
    model, whole = models(rank, dtype)
    model.head.bias.detach().add_(rank.index)
    reducer = Reducer(model)
    for x in batches(rank, 2):
        loss_of(model(rank.share(x), [rank.index % 2])).backward()
        assert model.branches[1 - rank.index % 2].bias.grad is None
        for index, share in enumerate(x.tensor_split(rank.size)):
            (loss_of(whole(share, [index % 2])) / rank.size).backward()
        reducer.reduce()
        assert_near(gradients(model), gradients(whole))
        model.zero_grad()
        whole.zero_grad()


@on_ranks
def test_a_reducer_averages_nested_tensors(rank):
    first, second = (torch.full((2,), 2.0 * rank.index, device=rank.device) for _ in range(2))
    reducer = Reducer([first, ("name", None, {"key": [second]})])
    assert first[0] == 2 * rank.index
    reducer.reduce()
    assert first.tolist() == second.tolist() == [rank.size - 1] * 2


@on_ranks(worlds=[TWO])
def test_a_reducer_averages_the_gradient_of_a_parameter_frozen_since(rank):
    layer = torch.nn.Linear(1, 1)
    reducer = Reducer(layer)
    (layer(torch.ones(1)) * rank.index).backward()
    layer.bias.requires_grad_(False)
    reducer.reduce()
    assert (layer.weight.grad.item(), layer.bias.grad.item()) == (0.5, 0.5)


@on_ranks(worlds=[TWO])
@pytest.mark.parametrize("dtype", [torch.int16, torch.bool, torch.float8_e4m3fn, torch.complex64])
def test_parameters_of_any_dtype_are_broadcast(rank, dtype):
    values = torch.full((2, 3), 1.0 - rank.index).to(dtype)
    parts = values.clone().t(), values[0, 0].clone(), values[:0]
    params = torch.nn.ParameterList(torch.nn.Parameter(part, False) for part in parts)
    Reducer(params)
    assert all((param.to(torch.complex64) == 1).all() for param in params)
