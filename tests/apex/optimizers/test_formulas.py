"""What each optimizer computes over several steps, and the options that only it has."""

from functools import partial

import pytest
import torch

from apex.optimizers import (
    FusedAdagrad,
    FusedAdam,
    FusedLAMB,
    FusedMixedPrecisionLamb,
    FusedNovoGrad,
    FusedSGD,
)
from support import optimizers as oracle
from support.numerics import BF16, F16, F32, F64, assert_matches
from support.optimizers import all_params, assert_same, give_grads, parameters, snapshot, train
from support.tensor_lists import doubles

optim = torch.optim
PAIRS = {
    "adamw": (FusedAdam, optim.AdamW),
    "adam": (partial(FusedAdam, adam_w_mode=False), optim.Adam),
    "sgd": (FusedSGD, optim.SGD),
    "dampened": tuple(partial(c, momentum=0.9, dampening=0.3) for c in (FusedSGD, optim.SGD)),
    "nesterov": tuple(partial(c, momentum=0.9, nesterov=True) for c in (FusedSGD, optim.SGD)),
    "adagrad": (FusedAdagrad, optim.Adagrad),
}
OPTIONS = {"lr": 0.05, "weight_decay": 0.1}


def assert_follows(ours, theirs):
    for got, wanted in zip(all_params(ours), all_params(theirs), strict=True):
        assert_matches(got, wanted)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("pair", PAIRS)
def test_follows_torch(device, pair, dtype):
    ours, theirs = (make(parameters(device, dtype), **OPTIONS) for make in PAIRS[pair])
    assert_follows(train(ours, range(4)), train(theirs, range(4)))


@pytest.mark.parametrize("pair", ["adamw", "dampened", "adagrad"])
def test_continues_from_a_checkpoint_of_torch(pair):
    theirs = train(PAIRS[pair][1](parameters("cpu"), **OPTIONS), range(3))
    ours = PAIRS[pair][0]([p.detach().clone() for p in all_params(theirs)], lr=1.0)
    ours.load_state_dict(theirs.state_dict())
    assert_follows(train(ours, range(3, 6)), train(theirs, range(3, 6)))


@pytest.mark.parametrize("pair", ["adamw", "dampened"])
@pytest.mark.parametrize("limit", [0.5, 1000])
def test_max_grad_norm_equals_clipping_first_and_leaves_the_gradients(device, pair, limit):
    def grouped():
        params = parameters(device)
        return [{"params": params[:2]}, {"params": params[2:]}]

    extra = {"eps": 0.1} if pair == "adamw" else {}  # or Adam would hardly notice the scale
    ours = PAIRS[pair][0](grouped(), max_grad_norm=limit, **OPTIONS, **extra)
    theirs = PAIRS[pair][1](grouped(), **OPTIONS, **extra)
    for step in range(3):
        give_grads(all_params(theirs), step)
        grads = [p.grad.clone() for p in all_params(theirs)]
        torch.nn.utils.clip_grad_norm_(all_params(theirs), limit)
        theirs.step()
        assert_same([p.grad for p in all_params(train(ours, [step]))], grads)
    assert_follows(ours, theirs)


@pytest.mark.parametrize("late", [0, 3])
def test_sgd_starts_each_parameters_momentum_at_its_own_first_gradient(device, late):
    ours, theirs = (make(parameters(device), **OPTIONS) for make in PAIRS["dampened"])
    for optimizer in (ours, theirs):
        for step in range(4):
            give_grads(params := all_params(optimizer), step)
            params[late].grad = params[late].grad if step >= 2 else None
            optimizer.step()
    assert_follows(ours, theirs)


def test_sgd_unscales_by_the_most_recent_scale_once(device):
    optimizer = FusedSGD([param := torch.zeros(8, device=device)], lr=1.0)
    param.grad, optimizer.most_recent_scale = torch.full_like(param, 4), 4.0
    optimizer.step()
    optimizer.step()
    assert param.tolist() == [-5] * 8
    assert not optimizer.state[param]["momentum_buffer"].any()


@pytest.mark.parametrize("make", [FusedLAMB, FusedMixedPrecisionLamb])
def test_lamb_holds_each_groups_limit_against_the_norm_of_all_gradients(device, make):
    limits, params = [0.5, 2.0, 0, None], parameters(device)
    groups = [{"params": [p], "max_grad_norm": m} for p, m in zip(params, limits, strict=True)]
    optimizer, before = make(groups, eps=0.1, **OPTIONS), doubles(params)
    give_grads(params, 0)
    grads = doubles([p.grad for p in params])
    norm = torch.stack([g.norm() for g in grads]).norm()
    optimizer.step()
    for param, p, g, limit in zip(params, before, grads, limits, strict=True):
        g = g * limit / norm if limit else g
        u, _, _ = oracle.adam_update(g, p, 0, 0, (0.9, 0.999), 0.1, 1, 1, 1, 0.1)
        assert_matches(param.grad, u)
        assert_matches(param, p - 0.05 * p.norm() / u.norm() * u)


def test_mixed_precision_lamb_skips_an_overflow_without_a_scaler(device):
    optimizer = train(FusedMixedPrecisionLamb(params := parameters(device), step=7), [0])
    before = snapshot(optimizer)
    params[-1].grad[0] = float("nan")
    optimizer.step()
    assert_same(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["step"].tolist() == [8]


def test_mixed_precision_lamb_takes_any_mix_of_groups(device):
    half, full, idle = (parameters(device, dtype, [(8,)]) for dtype in (F16, F32, F32))
    groups = [{"params": half, "lr": 0.25}, {"params": full}, {"params": idle}]
    optimizer = FusedMixedPrecisionLamb(groups, lr=0.5, reduced_precision_dtype=F16)
    before = doubles(half + full)
    assert optimizer.step(lambda: (half[0].sum() + full[0].sum()).backward() or 3) == 3
    for param, old, lr in zip(half + full, before, (0.25, 0.5), strict=True):
        assert (param - old).norm().item() == pytest.approx(lr * old.norm().item(), rel=1e-2)
    masters = [group["params"][0] for group in optimizer.param_groups_full_precision]
    assert (masters[0].dtype, masters[1:]) == (F32, [None, None])


@pytest.mark.parametrize("init_zero", [False, True])
@pytest.mark.parametrize("kind", [0, 2])
def test_novograd_ties_each_norm_to_its_parameter(device, kind, init_zero):
    params = parameters(device)
    optimizer = FusedNovoGrad(params, norm_type=kind, init_zero=init_zero, **OPTIONS)
    wanted = [[p, 0, None] for p in doubles(params)]
    for step, idle in enumerate([0, 1, 1, 3], 1):
        give_grads(params, step)
        params[idle].grad = None
        optimizer.step()
        for param, own in zip(params, wanted, strict=True):
            if param.grad is not None:
                g = param.grad.double()
                if own[2] is None:
                    own[2] = (g.norm() if kind else g.abs().max()) * (not init_zero)
                own[:] = oracle.novograd(
                    g, *own, 0.05, (0.9, 0.999), 1e-8, step, 1, 0.1, 1, 1, kind
                )
            assert_matches(param, own[0])
    halves, others = optimizer.param_groups[0]["exp_avg_sq"]
    assert len(halves) == 0
    assert_matches(others, torch.stack([own[2] for own in wanted[:3]]))


def test_novograd_loads_norms_that_were_saved_by_dtype_as_apex_does():
    def make():
        return FusedNovoGrad([*parameters("cpu")[:2], *parameters("cpu", F16)[2:]], **OPTIONS)

    unbroken, saved = train(make(), range(4)), train(resumed := make(), range(2)).state_dict()
    saved["state"] = {i: {"exp_avg": state["exp_avg"]} for i, state in saved["state"].items()}
    resumed.load_state_dict(saved)
    assert_same(snapshot(train(resumed, range(2, 4))), snapshot(unbroken))
    saved["param_groups"][0]["exp_avg_sq"][0] = torch.ones(5)
    with pytest.raises(ValueError, match="5 running norms for 2 parameters"):
        resumed.load_state_dict(saved)


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize(
    ("make", "key"),
    [
        (FusedAdam, "exp_avg_sq"),
        (partial(FusedAdam, capturable=True), "exp_avg_sq"),
        (FusedLAMB, "exp_avg_sq"),
        (FusedAdagrad, "sum"),
    ],
)
def test_squared_gradients_of_half_parameters_do_not_underflow(device, make, key, dtype):
    optimizer = make([param := torch.ones(8, dtype=dtype, device=device)])
    param.grad = torch.full_like(param, 2**-13)
    optimizer.step()
    wanted = 2**-26 * (1 if key == "sum" else 0.001)
    assert optimizer.state[param][key].tolist() == pytest.approx([wanted] * 8, rel=1e-6, abs=0)


def test_a_parameter_that_is_infinite_stays_so_without_weight_decay(device):
    param = torch.full((8,), -float("inf"), device=device)
    param.grad = torch.zeros_like(param)
    FusedAdam([param]).step()
    assert param.isneginf().all()


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        *[
            (make, {"amsgrad": True}, RuntimeError, "AMSGrad")
            for make in (FusedAdam, FusedLAMB, FusedMixedPrecisionLamb, FusedNovoGrad)
        ],
        (FusedAdam, {"master_weights": True}, RuntimeError, "capturable=True"),
        (FusedAdam, {"betas": (0.9, 1.0)}, ValueError, r"betas is \(0.9, 1.0\)"),
        (FusedAdam, {"lr": "1e-3"}, ValueError, "lr is '1e-3'"),
        (FusedAdam, {"eps": -1.0}, ValueError, "eps is -1.0"),
        (FusedAdam, {"state_dtype": F16}, ValueError, "state_dtype is torch.float16"),
        (FusedAdam, {"max_grad_norm": -1}, ValueError, "max_grad_norm is -1"),
        (FusedSGD, {}, ValueError, "required"),
        (FusedSGD, {"lr": -1}, ValueError, "lr is -1"),
        (FusedSGD, {"lr": 1, "momentum": -1}, ValueError, "momentum is -1"),
        (FusedSGD, {"lr": 1, "weight_decay": -1}, ValueError, "weight_decay is -1"),
        (FusedSGD, {"lr": 1, "nesterov": True}, ValueError, "nesterov needs a momentum"),
        (FusedNovoGrad, {"norm_type": 1}, RuntimeError, "norm_type is 1"),
        (FusedMixedPrecisionLamb, {"reduced_precision_dtype": F64}, ValueError, "float64"),
    ],
)
def test_bad_options_are_named(make, options, error, message):
    with pytest.raises(error, match=message):
        make(parameters("cpu"), **options)


def test_adam_points_the_older_step_to_the_older_class():
    with pytest.raises(RuntimeError, match=r"apex\.contrib\.optimizers\.FusedAdam"):
        FusedAdam(parameters("cpu")).step(scale=2.0)
