"""Master weights, loss scaling, and bfloat16 state with stochastic rounding."""

import copy
from functools import partial

import pytest
import torch

from apex.optimizers import FusedAdagrad, FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD
from apexjit.runtime import batches, forced_backend
from support.numerics import BF16, F16, F32, assert_matches
from support.optimizers import (
    MAKERS,
    all_params,
    assert_same,
    give_grads,
    parameters,
    snapshot,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:GradScaler is going to stop passing itself")

CapturableAdam = partial(FusedAdam, capturable=True)
LeanAdam = partial(FusedAdam, state_dtype=BF16, stochastic_rounding=True)
WITH_MASTERS = [
    CapturableAdam,
    partial(FusedSGD, momentum=0.9),
    FusedLAMB,
    FusedNovoGrad,
    FusedAdagrad,
]


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("make", WITH_MASTERS)
def test_masters_gather_steps_too_small_for_the_parameter(device, make, dtype):
    half, full = (torch.full((8,), 1.5, dtype=d, device=device) for d in (dtype, F32))
    mixed = make([half, beside := full.clone()], lr=1e-4, master_weights=True)
    plain = make([full, full.clone()], lr=1e-4)
    for optimizer in [mixed, plain] * 3:
        for param in all_params(optimizer):
            param.grad = torch.full_like(param, 0.125)
        optimizer.step()
    for weight in (mixed.state[half]["master_param"], beside):
        assert (1.5 - weight).tolist() == pytest.approx((1.5 - full).tolist(), rel=1e-2)
    assert full[0] < 1.5
    assert_matches(half, full)
    assert "master_param" not in mixed.state[beside]


@pytest.mark.parametrize("steps_before", [0, 1])
def test_weights_that_are_loaded_or_edited_win_over_their_masters(device, steps_before):
    optimizer = CapturableAdam(params := parameters(device, BF16), lr=1e-3, master_weights=True)
    master = train(optimizer, range(steps_before)).param_groups_master[0]["params"][1]
    before = master.clone()
    params[1].data[0] = 40
    optimizer.param_groups[0]["lr"].zero_()
    train(optimizer, [1])
    assert params[1][0] == master[0] == 40
    assert master[1:].equal(before[1:])


def test_a_checkpoint_without_masters_takes_them_from_the_parameters():
    saved = train(FusedAdam(params := parameters("cpu", F16)), [0]).state_dict()
    optimizer = CapturableAdam(params, master_weights=True)
    optimizer.load_state_dict(saved)
    assert_same(optimizer.param_groups_master[0]["params"], [p.detach().float() for p in params])
    assert_same(optimizer.param_groups[0]["step"], torch.ones(1, dtype=torch.int32))


def test_a_subclass_can_step_through_amp_c(device):
    ours, theirs = (CapturableAdam(parameters(device, F16), master_weights=True) for _ in "ab")
    give_grads(params := all_params(theirs), 0)
    lists = [[p.grad for p in params], params, [], [], theirs.param_groups_master[0]["params"]]
    for param in params:
        lists[2].append(theirs.state[param]["exp_avg"])
        lists[3].append(theirs.state[param]["exp_avg_sq"])
    options = theirs.param_groups[0]["lr"], 0.9, 0.999, 1e-8, 1, theirs.adam_w_mode, 1, 0, 1
    theirs.multi_tensor_adam_capturable_master(1, theirs._dummy_overflow_buf, lists, *options)
    torch.testing.assert_close(snapshot(train(ours, [0]))[:4], snapshot(theirs)[:4])
    assert FusedAdam(params).param_groups_master == [{"params": [None] * 4}]


def scaled_step(optimizer, scaler, seed, overflow=False, unscale_first=False):
    scale = scaler.scale(torch.ones((), device=all_params(optimizer)[0].device)).item()
    give_grads(all_params(optimizer), seed, scale)
    if overflow:
        all_params(optimizer)[-1].grad[0] = float("inf")
    if unscale_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("name", MAKERS)
def test_a_grad_scaler_unscales_once_and_an_overflow_counts_for_nothing(
    device, name, unscale_first
):
    def make():
        params = parameters(device)
        return MAKERS[name]([{"params": params[:2]}, {"params": params[2:]}])

    optimizer, scaler = make(), torch.amp.GradScaler(device.type, init_scale=256)
    for seed, overflow in [(9, True), (0, False), (9, True), (1, False)]:
        scaled_step(optimizer, scaler, seed, overflow, unscale_first)
    plain = train(make(), range(2))
    torch.testing.assert_close(snapshot(optimizer), snapshot(plain))
    torch.testing.assert_close(*([p.grad for p in all_params(o)] for o in (optimizer, plain)))
    assert scaler.get_scale() == 64


def test_a_grad_scaler_works_with_half_gradients_and_clipping(device):
    make = partial(CapturableAdam, eps=0.1, master_weights=True, max_grad_norm=0.5)
    optimizer = make(parameters(device, F16))
    scaled_step(optimizer, torch.amp.GradScaler(device.type, init_scale=256), 0)
    plain = train(make(parameters(device, F16)), [0])
    torch.testing.assert_close(snapshot(optimizer), snapshot(plain))


@pytest.mark.parametrize("make", [FusedAdam, CapturableAdam])
def test_a_scale_and_a_flag_set_as_attributes_are_honoured(device, make):
    optimizer = make(params := parameters(device), eps=0.1)
    for flag in (1.0, 0.0):
        optimizer.grad_scale, optimizer.found_inf = torch.tensor([4.0, flag], device=device)
        give_grads(params, 0, 4)
        optimizer.step()
    plain = train(make(parameters(device), eps=0.1), [0])
    torch.testing.assert_close(snapshot(optimizer), snapshot(plain))


def test_stochastic_rounding_is_unbiased_and_differs_by_step_tensor_and_seed(device):
    def rounded_down(seed=0, step=0):
        params = [torch.full((4096,), 1.5, dtype=BF16, device=device) for _ in range(2)]
        group = {"params": params, "rounding_seed": seed, "step": step}
        optimizer = LeanAdam([group], lr=2**-9, betas=(0, 0))  # a quarter of the spacing
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
        assert set(torch.cat(params).tolist()) == {1.5, 1.5 - 2**-7}
        return [param < 1.5 for param in params]

    first, second = rounded_down()
    assert_same(rounded_down(), [first, second])
    assert first.float().mean().item() == pytest.approx(1 / 4, abs=0.025)
    for other in (second, first.roll(1), rounded_down(seed=1)[0], rounded_down(step=1)[0]):
        assert (first & other).float().mean().item() == pytest.approx(1 / 16, abs=0.015)


@pytest.mark.parametrize("capturable", [False, True])
def test_kernel_and_twin_round_alike(kernel_device, capturable, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_FOR_A_THREAD", 64)  # the twin then works in pieces

    def run():
        params = parameters(kernel_device, BF16, [(7,), (64, 40)])
        optimizer = train(LeanAdam(params, lr=0.01, capturable=capturable), range(2))
        return torch.cat([t.flatten() for own in snapshot(optimizer)[:2] for t in own.values()])

    by_kernel = run()
    with forced_backend("torch"):
        assert (run() != by_kernel).float().mean() < 0.003  # float32 results differ in last bits


def test_rounding_keeps_values_that_are_not_finite(device):
    param = torch.tensor([float("inf"), -float("inf"), float("nan"), 0] * 8, device=device).to(BF16)
    before, param.grad = param.clone(), torch.zeros_like(param)
    LeanAdam([param]).step()
    assert_same(param, before)


def test_lean_state_takes_four_bytes_and_resumes_exactly_whatever_the_global_seed(real_device):
    unbroken = train(LeanAdam(parameters(real_device, BF16)), range(2))
    unbroken.param_groups[0]["rounding_seed"] = 12
    resumed = LeanAdam(params := copy.deepcopy(all_params(unbroken)))
    resumed.load_state_dict(unbroken.state_dict())
    train(unbroken, range(2, 4))
    torch.manual_seed(1)
    assert_same(snapshot(train(resumed, range(2, 4))), snapshot(unbroken))
    assert sum(t.nbytes for t in resumed.state[params[0]].values()) == 4 * params[0].numel()


def test_stochastic_rounding_refuses_float16_parameters():
    with pytest.raises(ValueError, match="master_weights=True"):
        train(LeanAdam(parameters("cpu", F16)), [0])


def test_bfloat16_with_stochastic_rounding_trains_as_well_as_float32(real_device):
    inputs = torch.randn(512, 32, device=real_device)
    start = 2 + torch.randn(32, 16, device=real_device)
    targets = inputs @ (start + 0.3 * torch.randn_like(start)) + torch.randn_like(inputs[:, :16])

    def final_loss(make, dtype):
        weight = start.to(dtype, copy=True).requires_grad_()
        optimizer = make([weight], lr=2e-3)
        for _ in range(600):
            optimizer.zero_grad()
            (loss := (inputs @ weight.float() - targets).square().mean()).backward()
            optimizer.step()
        return loss.item()

    best = final_loss(FusedAdam, F32)
    assert final_loss(LeanAdam, BF16) < 1.01 * best
    assert final_loss(FusedAdam, BF16) > 2 * best  # rounding to nearest loses most steps


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_sgd_does_not_round_its_rate_or_momentum_to_16_bits(dtype):
    param = torch.zeros(4000, dtype=dtype)
    optimizer = FusedSGD([param], lr=0.3, momentum=0.9)
    buffer = optimizer.state[param]["momentum_buffer"] = torch.randn_like(param)
    param.grad, wanted = torch.zeros_like(param), (buffer.float() * 0.9).to(dtype)
    optimizer.step()
    assert buffer.equal(wanted)
    assert param.equal((wanted.float() * -0.3).to(dtype))
