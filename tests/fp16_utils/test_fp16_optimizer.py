import pickle
from functools import partial

import pytest
import torch

from apex import optimizers
from apex.contrib.optimizers import fp16_optimizer as contrib
from apex.contrib.optimizers import fused_adam, fused_sgd
from apex.fp16_utils import DynamicLossScaler, FP16_Optimizer, convert_network
from support.numerics import F16, F32
from support.precision import INF, Sum, assert_same, values

EVERY_WRAPPER = {
    "fp16_utils": (FP16_Optimizer, torch.optim.SGD),
    "contrib": (contrib.FP16_Optimizer, optimizers.FusedSGD),
    "contrib-older": (contrib.FP16_Optimizer, fused_sgd.FusedSGD),
}
every_wrapper = pytest.mark.parametrize(
    ("kind", "inner"), EVERY_WRAPPER.values(), ids=EVERY_WRAPPER
)


def wrapped(kind=FP16_Optimizer, inner=torch.optim.SGD, device="cpu", lr=1.0, **options):
    model = convert_network(Sum().to(device), F16)
    return model, kind(inner(model.parameters(), lr=lr), **options)


@every_wrapper
def test_passes_add_up_and_both_dtypes_are_updated(device, kind, inner):
    model, optimizer = wrapped(kind, inner, device, static_loss_scale=64)
    for step, clear in enumerate([optimizer.zero_grad, model.zero_grad, optimizer.zero_grad], 1):
        clear()
        optimizer.backward(model(0.125))
        optimizer.backward(model(0.125))
        optimizer.step()
        assert values([model.weight, model.norm.weight]) == {1 - 0.25 * step}


@every_wrapper
def test_a_parameter_with_no_new_gradient_is_left_alone(kind, inner):
    model, optimizer = wrapped(kind, inner, static_loss_scale=4)
    for without in [], ["spare", "norm.weight", "norm.bias"]:
        model.zero_grad()
        optimizer.backward(model(0.25, without))
        optimizer.step()
    assert (values([model.weight]), values([model.spare, model.norm.weight])) == ({0.5}, {0.75})


@every_wrapper
def test_an_overflow_skips_the_step_and_halves_the_scale(real_device, kind, inner, capsys):
    model, optimizer = wrapped(kind, inner, real_device, dynamic_loss_scale=True)
    for slope in INF, 0.25:
        optimizer.zero_grad()
        optimizer.backward(model(slope))
        assert optimizer.step() is None
    assert values([model.weight, model.norm.weight]) == {0.75}
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("Gradient overflow.") and line.endswith("32768.0")


@every_wrapper
@pytest.mark.parametrize("model_first", [True, False])
def test_a_checkpoint_restores_the_masters_exactly(kind, inner, model_first, tmp_path):
    def train(model, optimizer, slopes):
        for slope in slopes:
            optimizer.zero_grad()
            optimizer.backward(model(slope))
            optimizer.step()
        return [param.detach().clone() for param in optimizer.param_groups[0]["params"]]

    make = partial(wrapped, kind, partial(inner, momentum=0.9), lr=0.01, dynamic_loss_scale=True)
    parts = make()
    train(*parts, [0.3, INF, 0.1])
    torch.save([part.state_dict() for part in parts], tmp_path / "saved")
    unbroken, fresh = train(*parts, [0.2, 0.7]), make()
    loads = list(zip(fresh, torch.load(tmp_path / "saved", weights_only=True), strict=True))
    for part, state in loads if model_first else reversed(loads):
        part.load_state_dict(state)
    assert_same(train(*fresh, [0.2, 0.7]), unbroken)


@every_wrapper
def test_a_checkpoint_of_another_model_is_refused_whole(kind, inner):
    _, optimizer = wrapped(kind, inner)
    other = kind(inner([torch.ones(8, dtype=F16, requires_grad=True)], lr=5))
    with pytest.raises(ValueError, match=r"shapes \[\[\[8\]\]\]"):
        optimizer.load_state_dict(other.state_dict())
    assert optimizer.param_groups[0]["lr"] == 1


def test_gradients_add_up_across_a_change_of_scale():
    arguments = {"init_scale": 4, "scale_window": 1}
    model, optimizer = wrapped(dynamic_loss_scale=True, dynamic_loss_args=arguments)
    optimizer.backward(model(1))
    optimizer.backward(model(2), update_master_grads=False)
    optimizer.backward(model(3))
    assert optimizer.loss_scale == 16
    assert values(optimizer.inspect_master_grad_data()[0]) == {6}
    assert optimizer.clip_master_grads(1.0) == pytest.approx(6 * 15**0.5)
    optimizer.zero_grad()
    assert values(param.grad for param in optimizer.param_groups[0]["params"]) == {0}
    optimizer.backward(model(INF))
    assert optimizer.overflow and optimizer.clip_master_grads(1.0) == -1
    assert optimizer.inspect_master_grad_data() is None


def test_gradients_are_unscaled_once_and_by_the_scale_that_they_have():
    model, optimizer = wrapped(static_loss_scale=8)
    optimizer.backward(model(0.25), update_master_grads=False)
    optimizer.loss_scale = 2
    for _ in range(2):
        optimizer.update_master_grads()
        assert values(optimizer.inspect_master_grad_data()[0]) == {0.25}


def test_a_script_may_scale_the_loss_itself():
    model, optimizer = wrapped(static_loss_scale=8)
    for optimizer.loss_scale in 8, 2:
        model.zero_grad()
        (model(0.25) * optimizer.loss_scale).backward()
        optimizer.update_master_grads()
        assert values(optimizer.inspect_master_grad_data()[0]) == {0.25}


def test_a_closure_is_run_again_until_it_does_not_overflow():
    model, optimizer = wrapped(inner=torch.optim.LBFGS, dynamic_loss_scale=True, verbose=False)

    def closure(factor=1):
        optimizer.zero_grad()
        optimizer.backward(loss := factor * (model.weight.float() - 3).square().sum())
        return loss

    assert optimizer.step(closure) == 32
    assert optimizer.loss_scale == 2**13 and values([model.weight]) == {3}
    with pytest.raises(RuntimeError, match="not finite even at a loss scale of 1"):
        optimizer.step(partial(closure, float("nan")))


def test_its_members_are_those_that_scripts_use():
    model, optimizer = wrapped()
    assert optimizer.fp16_groups == [[model.weight, model.spare]]
    assert optimizer.fp32_from_fp32_groups == [[model.norm.weight, model.norm.bias]]
    assert [master.dtype for master in optimizer.fp32_from_fp16_groups[0]] == [F32, F32]
    assert optimizer.state is optimizer.optimizer.state
    optimizer.loss_scale = 8
    assert optimizer.state_dict()["loss_scaler"].loss_scale() == 8
    optimizer.load_state_dict(optimizer.state_dict() | {"loss_scaler": DynamicLossScaler(32)})
    assert optimizer.loss_scale == 32 and optimizer.loss_scaler.dynamic
    with pytest.raises(RuntimeError, match="state_dict"):
        pickle.dumps(optimizer)


@pytest.mark.parametrize("adam", [fused_adam.FusedAdam, optimizers.FusedAdam])
def test_contrib_wraps_either_adam_and_follows_its_float32_run(real_device, adam):
    adam = partial(adam, eps=0.1, max_grad_norm=1.0)
    model, optimizer = wrapped(contrib.FP16_Optimizer, adam, real_device, 0.1, static_loss_scale=32)
    plain = Sum().to(real_device)
    plain_optimizer = adam(plain.parameters(), lr=0.1)
    for slope in 0.125, 2, 0.5:
        optimizer.zero_grad()
        optimizer.backward(model(slope))
        optimizer.step()
        plain_optimizer.zero_grad()
        plain(slope).backward()
        plain_optimizer.step()
    torch.testing.assert_close(optimizer.fp32_groups[0], list(plain.parameters()))
    assert_same(model.weight, optimizer.fp32_groups[0][0].half())
    assert optimizer.fp16_groups == [list(model.parameters())]


def test_contrib_doubles_after_a_clean_window_and_saves_its_counters():
    model, optimizer = wrapped(contrib.FP16_Optimizer, lr=0, dynamic_loss_scale=True)
    optimizer.scale_window = 2
    for slope in 0.1, INF, INF, 0.1, 0.1:
        optimizer.zero_grad()
        optimizer.backward(model(slope))
        optimizer.step()
    state = optimizer.state_dict()
    del state["optimizer_state_dict"], state["fp32_groups"]
    assert state == {
        "dynamic_loss_scale": True,
        "cur_scale": 2**15,
        "cur_iter": 5,
        "last_overflow_iter": 2,
        "scale_factor": 2,
        "scale_window": 2,
    }
    with pytest.raises(SystemError, match="dynamic_loss_args"):
        wrapped(contrib.FP16_Optimizer, dynamic_loss_scale=True, dynamic_loss_args={})


def test_contrib_loads_a_checkpoint_whose_groups_are_flat():
    _, optimizer = wrapped(contrib.FP16_Optimizer, fused_adam.FusedAdam)
    flat, state = torch.arange(15.0), optimizer.state_dict()
    moments = {"step": 3, "exp_avg": flat + 100, "exp_avg_sq": flat + 200}
    group = state["optimizer_state_dict"]["param_groups"][0] | {"params": [94021]}
    state["optimizer_state_dict"] = {"state": {94021: moments}, "param_groups": [group]}
    del state["fp32_groups"]
    optimizer.load_state_dict(state | {"fp32_groups_flat": [flat]})
    spare = optimizer.fp32_groups[0][1]
    assert spare.tolist() == [8, 9, 10]
    assert optimizer.state[spare]["exp_avg_sq"].tolist() == [208, 209, 210]
    assert optimizer.state[spare]["step"] == 3
