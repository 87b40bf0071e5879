from functools import partial

import pytest
import torch
from torch import nn

from apex import amp
from apex.amp import _amp_state
from apex.optimizers import FusedAdam, FusedSGD
from support.precision import INF, Sum, backward, gradients, initialize, scale, values

SCALED = [("O1", {}), ("O2", {}), ("O2", {"loss_scale": 1}), ("O3", {"loss_scale": 4})]
every_scaled_setup = pytest.mark.parametrize(("level", "options"), SCALED)
both_dynamic_levels = pytest.mark.parametrize("level", ["O1", "O2"])


def test_misuse_is_named():
    model = Sum()
    stranger = torch.optim.SGD(model.parameters(), lr=1)
    with pytest.raises(RuntimeError, match=r"earlier call to amp\.initialize"):
        backward(model(1), stranger)
    model, optimizer = initialize(model)
    with pytest.raises(RuntimeError, match="SGD was not passed"):
        backward(model(1), stranger)
    with pytest.raises(IndexError, match=r"loss_id is 1.*num_losses=1"):
        backward(model(1), optimizer, loss_id=1)


@every_scaled_setup
def test_passes_add_up_to_the_true_gradient(device, level, options):
    model, optimizer = initialize(Sum().to(device), level, **options)
    for step in 1, 2:
        optimizer.zero_grad()
        backward(model(0.25), optimizer)
        backward(model(0.125), (optimizer,))
        assert gradients(optimizer) == {0.375}
        optimizer.step()
        assert values([model.weight, model.norm.weight]) == {1 - 0.375 * step}


def test_half_gradients_keep_only_the_newest_scaled_values():
    model, optimizer = initialize(Sum(), loss_scale=8)
    backward(model(1), optimizer)
    backward(model(2), optimizer)
    assert values([model.weight.grad]) == {16}


@every_scaled_setup
@pytest.mark.parametrize("delays", ["DDO", "ODO", "ODDODO"])
def test_delayed_passes_are_unscaled_once(real_device, level, options, delays):
    model, optimizer = initialize(Sum().to(real_device), level, **options)
    for kind in delays:
        backward(model(0.125), optimizer, delay_unscale=kind == "D")
        assert optimizer._amp_stash.params_have_scaled_gradients == (kind == "D")
    assert gradients(optimizer) == {0.125 * len(delays)}


@both_dynamic_levels
def test_delayed_gradients_survive_another_scale_or_an_early_step(level):
    model, optimizer = initialize(Sum(), level, num_losses=2)
    backward(model(0.125), optimizer, delay_unscale=True)
    _amp_state.loss_scalers[0]._loss_scale = 16
    backward(model(0.125), optimizer, delay_unscale=True)
    _amp_state.loss_scalers[1]._loss_scale = 4
    backward(model(0.25), optimizer, loss_id=1, delay_unscale=True)
    optimizer.step()
    assert values([model.weight, model.norm.weight]) == {0.5}


@both_dynamic_levels
def test_a_parameter_left_out_of_a_pass_keeps_its_gradient(level):
    model, optimizer = initialize(Sum(), level)
    backward(model(0.25), optimizer)
    backward(model(0.5, without=["spare", "norm.bias"]), optimizer)
    grads = [values([param.grad]) for param in amp.master_params(optimizer)]
    assert grads == [{0.75}, {0.25}, {0.75}, {0.25}]


@both_dynamic_levels
def test_an_overflow_skips_one_step_and_halves_the_scale(device, level, capsys):
    model, optimizer = initialize(Sum().to(device), level, verbosity=1)
    capsys.readouterr()
    for slope in INF, float("nan"), 0.25:
        backward(model(slope), optimizer)
    assert scale() == 2**14, "the last pass is clean, whatever it is added to"
    assert optimizer._amp_stash.already_patched
    assert optimizer.step() is None
    assert values([model.weight]) == {1}
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("Gradient overflow.") and "scaler 0" in line and "16384" in line
    optimizer.zero_grad()
    backward(model(0.25), optimizer)
    optimizer.step()
    assert values([model.weight]) == {0.75}


def test_a_static_scale_never_skips():
    model, optimizer = initialize(Sum(), loss_scale=2)
    backward(model(INF), optimizer)
    optimizer.step()
    assert values([model.weight]) == {-INF}
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 2, "unskipped": 1}}


@both_dynamic_levels
@pytest.mark.parametrize("checked_later", [True, False])
def test_an_unchecked_overflow_is_not_forgotten(real_device, level, checked_later):
    model, optimizer = initialize(Sum().to(real_device), level)
    backward(model(INF), optimizer, delay_overflow_check=True)
    assert scale() == 2**16
    if checked_later:
        backward(model(0.25), optimizer)
    optimizer.step()
    assert (values([model.weight]), scale()) == ({1}, 2**15)
    optimizer.zero_grad()
    backward(model(0.25), optimizer, delay_overflow_check=True)
    optimizer.step()
    assert (values([model.weight]), scale()) == ({0.75}, 2**15)


def test_an_unchecked_overflow_on_the_device_skips_one_step_only():
    model, optimizer = initialize(Sum(), optimizer=partial(FusedAdam, capturable=True), lr=0.25)
    for slope in INF, 0.25, 0.25:
        optimizer.zero_grad()
        backward(model(slope), optimizer, delay_overflow_check=True)
        optimizer.step()
    assert values([model.weight]) == {0.5}
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 2**15, "unskipped": 0}}


def test_a_script_may_check_for_overflow_itself_as_bert_does():
    model, optimizer = initialize(Sum())
    scaler, own_flag = _amp_state.loss_scalers[0], torch.zeros(1, dtype=torch.int32)
    for slope in INF, 0.25:
        backward(model(slope), optimizer, delay_overflow_check=True)
        scaler._overflow_buf = own_flag.fill_(slope == INF)
        if scaler.update_scale():
            for master in optimizer._amp_stash.all_fp32_from_fp16_params:
                master.grad = None
        else:
            optimizer.step()
        model.zero_grad()
    assert (values([model.weight]), scale()) == ({0.75}, 2**15)


@both_dynamic_levels
def test_each_loss_has_its_scale_and_only_listed_optimizers_skip(level):
    models = [Sum(), Sum()]
    optimizers = [torch.optim.SGD(model.parameters(), lr=1) for model in models]
    amp.initialize(models, optimizers, opt_level=level, num_losses=2)
    backward(models[0](0.25) + models[1](0.5), optimizers, loss_id=0)
    backward(models[1](INF), optimizers[1], loss_id=1)
    for optimizer in optimizers:
        optimizer.step()
    assert [values([model.weight]) for model in models] == [{0.75}, {1}]
    assert (scale(0), scale(1)) == (2**16, 2**15)


@both_dynamic_levels
def test_a_parameter_of_two_optimizers_is_unscaled_once_and_gets_both_updates(level):
    model = Sum()
    optimizers = [torch.optim.SGD(model.parameters(), lr=1) for _ in range(2)]
    amp.initialize(model, optimizers, opt_level=level)
    for _ in range(2):
        backward(model(0.125), [*optimizers, optimizers[0]])
    for optimizer in optimizers:
        optimizer.step()
    assert values([model.weight, model.norm.weight]) == {0.5}


@both_dynamic_levels
def test_a_failed_pass_leaves_the_earlier_gradients(level):
    model, optimizer = initialize(Sum(), level)
    backward(model(0.25), optimizer)
    with pytest.raises(MemoryError), amp.scale_loss(model(0.5), optimizer) as scaled:
        scaled.backward()
        raise MemoryError
    assert gradients(optimizer) == {0.25}


@both_dynamic_levels
def test_zero_grad_may_come_inside_the_block(level):
    model, optimizer = initialize(Sum(), level)
    for _ in range(2):
        with amp.scale_loss(model(0.25), optimizer) as scaled:
            optimizer.zero_grad()
            scaled.backward()
    assert gradients(optimizer) == {0.25}


@both_dynamic_levels
@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_models_zero_grad_discards_the_passes_so_far(level, delayed, set_to_none):
    model, optimizer = initialize(Sum(), level)
    backward(model(0.25), optimizer)
    backward(model(0.25), optimizer, delay_unscale=delayed)
    model.zero_grad(set_to_none)
    backward(model(0.125), optimizer)
    assert gradients(optimizer) == {0.125}


def test_another_write_to_the_models_gradients_keeps_the_passes_so_far():
    model, optimizer = initialize(nn.Linear(1, 1, bias=False))
    backward(model.weight.sum().float() / 8, optimizer)
    model.weight.grad.clamp_(max=1)
    backward(model.weight.sum().float() / 8, optimizer)
    assert gradients(optimizer) == {0.25}


@pytest.mark.parametrize("cleared", [False, True])
def test_a_clipped_pass_of_zeros_is_told_from_a_zero_grad(real_device, cleared):
    model, optimizer = initialize(Sum().to(real_device))
    for slope in 0.25, 0:
        backward(model(slope), optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1e9)
    if cleared:
        model.zero_grad(set_to_none=False)
    backward(model(0.125), optimizer)
    assert gradients(optimizer) == {0.125 if cleared else 0.375}


def test_a_pass_that_misses_the_model_keeps_the_masters_gradients():
    model, optimizer = initialize(nn.Linear(1, 1, bias=False))
    for loss in model.weight.sum(), torch.ones((), requires_grad=True), model.weight.sum():
        backward(loss.float() / 8, optimizer)
    assert gradients(optimizer) == {0.25}


@pytest.mark.parametrize("optimizers", [1, 3])
def test_gradients_that_share_memory_are_unscaled_once(optimizers):
    a, b, c = model = nn.ParameterList([torch.ones(2), torch.ones(2), torch.ones(4)])
    optimizers = [torch.optim.SGD(list(model)[i::optimizers], lr=1) for i in range(optimizers)]
    amp.initialize(model, optimizers, opt_level="O1")
    backward((0.25 * (torch.cat([a, b]) + c[None])).sum(), optimizers)
    assert values(param.grad for param in model) == {0.25}


@both_dynamic_levels
def test_blocks_may_be_nested_if_they_share_their_scale(level):
    model, optimizer = initialize(Sum(), level, num_losses=2)
    with amp.scale_loss(model(0.25), optimizer) as outer:
        outer.backward()
        backward(model(0.125), optimizer)
        with pytest.raises(RuntimeError, match="same loss_id"):
            backward(model(0.125), optimizer, loss_id=1)
    assert gradients(optimizer) == {0.375}


@both_dynamic_levels
def test_a_step_inside_the_block_is_refused(level):
    model, optimizer = initialize(Sum(), level)
    with (
        pytest.raises(RuntimeError, match="inside the scale_loss block"),
        amp.scale_loss(model(0.25), optimizer) as scaled,
    ):
        scaled.backward()
        optimizer.step()
    optimizer.step()
    assert values(model.parameters()) == {0, 1}


def test_a_step_says_so_if_its_masters_never_get_gradients():
    model, optimizer = initialize(Sum(), half_dtype=torch.bfloat16)
    model(0.25).backward()
    with pytest.warns(UserWarning, match="never been listed in amp.scale_loss"):
        optimizer.step()


@both_dynamic_levels
def test_sparse_gradients_are_unscaled_and_checked(real_device, level):
    model, optimizer = initialize(nn.Embedding(3, 2, sparse=True).to(real_device), level)
    rows = torch.tensor([0, 2, 2], device=real_device)
    for _ in range(2):
        backward(model(rows).sum() / 8, optimizer)
    (weight,) = amp.master_params(optimizer)
    assert weight.grad.is_sparse and weight.grad.to_dense()[:, 0].tolist() == [0.25, 0, 0.5]
    optimizer.zero_grad()
    backward(model(rows).sum() * INF, optimizer)
    assert scale() == 2**15


@both_dynamic_levels
def test_strided_and_complex_gradients_are_unscaled(level):
    model = nn.ParameterList([torch.ones(4, 6)[:, ::2], torch.ones(2, dtype=torch.complex64)])
    model, optimizer = initialize(model, level)
    for _ in range(2):
        with amp.scale_loss(
            model[0].float().sum() / 8 + model[1].real.sum() / 8, optimizer
        ) as loss:
            loss.backward()
            model[0].grad = model[0].grad.repeat(1, 2)[:, ::2]
    assert gradients(optimizer) == {0.25}


@pytest.mark.parametrize("can_count_holders", [True, False])
def test_a_gradient_that_the_script_keeps_is_never_overwritten(can_count_holders, monkeypatch):
    if not can_count_holders:
        monkeypatch.setattr("apexjit.precision.gradients._holders_of_storage", None)
    model, optimizer = initialize(Sum())
    kept = []
    for slope, keep in (0.5, lambda g: g), (0.25, torch.detach), (0.125, torch.clone):
        backward(model(slope), optimizer)
        kept.append(keep(next(amp.master_params(optimizer)).grad))
        optimizer.step()
    assert [values([grad]) for grad in kept] == [{0.5}, {0.25}, {0.125}]


def test_a_steady_step_reuses_the_memory_of_small_gradients():
    model, optimizer = initialize(Sum())
    buffers = []
    for _ in range(3):
        optimizer.zero_grad()
        backward(model(0.25), optimizer)
        buffers.append(optimizer._amp_stash.gradients.buffers)
        optimizer.step()
    assert buffers[0] is buffers[2]


def test_fused_sgd_can_leave_the_masters_without_gradients(device):
    model = Sum().to(device)
    optimizer = FusedSGD(model.parameters(), lr=1, materialize_master_grads=False)
    amp.initialize(model, optimizer, opt_level="O2", num_losses=2)
    _amp_state.loss_scalers[1]._loss_scale = 64
    for step in 1, 2:
        optimizer.zero_grad()
        for loss_id, without in (0, ()), (1, ["spare"]), (0, ()):
            backward(model(0.125, without), optimizer, loss_id=loss_id)
        assert next(amp.master_params(optimizer)).grad is None
        assert (values([model.weight.grad]), optimizer.most_recent_scale) == ({0.375 * 64}, 64)
        optimizer.step()
        assert values([model.weight, model.norm.weight]) == {1 - 0.375 * step}
        assert values([model.spare]) == {1 - 0.25 * step}
    backward(model(INF), optimizer)
    optimizer.step()
    assert (values([model.weight]), optimizer.most_recent_scale) == ({0.25}, 1)


def test_a_closure_runs_with_casts_and_its_overflow_cancels_the_step():
    model, optimizer = initialize(Sum(), "O1")

    def closure(slope):
        assert torch.is_autocast_enabled("cpu")
        optimizer.zero_grad()
        backward(loss := model(slope), optimizer)
        return loss

    assert optimizer.step(lambda: closure(INF)) is None
    assert optimizer.step(closure=lambda: closure(0.25)) == 0.25 * 13
    assert values([model.weight]) == {0.75}
