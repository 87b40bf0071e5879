"""Gradients whose memory is missing, shared, or not what their values say."""

import pytest
import torch

from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdam, FusedLAMB
from support.optimizers import MAKERS, all_params, assert_same, parameters, snapshot, train

SHAPES = [(2, 8), (2, 8), (1, 8)]


def zeros_without_memory(params):
    sum(param.sgn().sum() for param in params).backward()
    assert params[0].grad._is_zerotensor()


def negated_views(params):
    for param in params:
        param.grad = torch._neg_view(param.detach() + 1)


def left_shared_by_autograd(params):
    first, second, _ = params
    (first[None] + second[None]).square().sum().backward()
    assert first.grad.data_ptr() == second.grad.data_ptr()


def one_tensor_twice(params):
    params[0].grad = params[1].grad = params[0].detach() + 1


def partly_shared(params):
    params[0].grad = params[0].detach() + 1
    params[2].grad = params[0].grad[1:]


@pytest.fixture(
    params=[
        zeros_without_memory,
        negated_views,
        left_shared_by_autograd,
        one_tensor_twice,
        partly_shared,
    ]
)
def unusual_and_plain(request, device):
    unusual, plain = (parameters(device, shapes=SHAPES) for _ in range(2))
    request.param(unusual)
    for param, model in zip(plain, unusual, strict=True):
        if model.grad is not None:
            param.grad = torch.empty_like(param).copy_(model.grad)
    return unusual, plain


def grads(params):
    return [param.grad for param in params]


@pytest.mark.parametrize("make", [FusedAdam, FusedLAMB])
@pytest.mark.parametrize("second_rate", [0.1, 0.2])
def test_a_step_is_that_of_plain_gradients(unusual_and_plain, make, second_rate):
    results = []
    for first, *others in unusual_and_plain:
        optimizer = make([{"params": [first]}, {"params": others, "lr": second_rate}], lr=0.1)
        optimizer.step()
        results.append([snapshot(optimizer), grads(all_params(optimizer))])
    torch.testing.assert_close(*results)


def test_clipping_is_that_of_plain_gradients(unusual_and_plain):
    results = [[clip_grad_norm_(params, 0.5), grads(params)] for params in unusual_and_plain]
    torch.testing.assert_close(*results)


def test_a_step_unscales_each_gradient_once(unusual_and_plain, device):
    results = []
    for params in unusual_and_plain:
        optimizer = FusedAdam(params, capturable=True)
        optimizer.grad_scale = torch.tensor(4.0, device=device)  # as a GradScaler sets it
        optimizer.step()
        results.append([snapshot(optimizer), grads(params)])
    torch.testing.assert_close(*results)


def test_neighbours_in_a_flat_buffer_stay_there(device):
    params, flat = parameters(device, shapes=SHAPES), torch.ones(5, 8, device=device)
    for param, part in zip(params, flat.split(2), strict=True):
        param.grad = part
    clip_grad_norm_(params, 1)
    assert flat.norm().item() == pytest.approx(1)


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("offset", [0, 24])
def test_a_freed_gradient_stops_the_whole_step(real_device, make, offset):
    first, _, last = parameters(real_device, shapes=SHAPES)
    optimizer = train(make([{"params": [first]}, {"params": [last], "lr": 0.02}]), [0])
    last.grad = torch.ones(32, device=real_device)[offset : offset + 8].view(1, 8)
    last.grad.untyped_storage().resize_(0)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError) as refusal:
        optimizer.step()
    last.grad = None  # printing it, as a failure would, crashes torch
    refusal.match("has no memory")
    assert_same(snapshot(optimizer), before)
