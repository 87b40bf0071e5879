import pickle
from functools import partial

import pytest
import torch

from apex import amp
from apex.amp import _amp_state
from apex.amp.scaler import LossScaler
from apex.optimizers import FusedAdam
from support.precision import INF, Sum, backward, initialize, scale, values

on_host_and_device = pytest.mark.parametrize(
    "optimizer", [FusedAdam, partial(FusedAdam, capturable=True)], ids=["host", "device"]
)


def scales_after(losses, model, optimizer):
    seen = []
    for loss in losses:
        optimizer.zero_grad()
        backward(loss(model) if callable(loss) else model(loss), optimizer)
        optimizer.step()
        seen.append(scale())
    return seen


@on_host_and_device
def test_the_scale_follows_what_scripts_write_and_keeps_its_limits(real_device, optimizer):
    limits = {"min_loss_scale": 4, "max_loss_scale": 16}
    model, optimizer = initialize(Sum().to(real_device), optimizer=optimizer, **limits)
    assert scale() == 16
    scaler = _amp_state.loss_scalers[0]
    scaler._loss_scale, scaler._scale_seq_len = 8, 2
    slopes = [1, 1, 1, 1, 1, INF, 1, INF, INF, 1]
    assert scales_after(slopes, model, optimizer) == [8, 16, 16, 16, 16, 8, 8, 4, 4, 4]
    assert scaler._unskipped == 1
    assert optimizer.param_groups[0]["step"] == 7


@on_host_and_device
def test_a_loss_that_stays_nan_leaves_the_scale_usable(real_device, optimizer):
    model, optimizer = initialize(Sum().to(real_device), optimizer=optimizer, max_loss_scale=4)
    assert scales_after([float("nan")] * 4, model, optimizer) == [2, 1, 1, 1]
    assert values([model.weight]) == {1}


@on_host_and_device
def test_huge_gradients_of_a_finite_loss_take_the_scale_below_1(real_device, optimizer):
    model, optimizer = initialize(Sum().to(real_device), optimizer=optimizer, max_loss_scale=1)
    assert scales_after([2.0**17] * 3, model, optimizer) == [0.5, 0.25, 0.25]
    assert scales_after([1e30] * 14, model, optimizer)[-3:] == [2.0**-14] * 3


@on_host_and_device
def test_any_pass_of_a_step_can_cancel_it(real_device, optimizer):
    model, optimizer = initialize(Sum().to(real_device), optimizer=optimizer, num_losses=2)
    for options in {}, {"loss_id": 1}, {"delay_overflow_check": True}:
        optimizer.zero_grad()
        backward(model(INF), optimizer, **options)
        backward(model(0.25), optimizer)
        assert optimizer._amp_stash.already_patched
        optimizer.step()
    assert values([model.weight]) == {1} and not optimizer._amp_stash.already_patched


def test_a_scaler_works_alone(device):
    scaler = LossScaler("dynamic", init_scale=64, scale_factor=4, scale_window=1)
    new, old, out = (torch.full((3,), value, device=device) for value in (128.0, 1.0, 0.0))
    scaler.unscale([new.half(), None], [out, None], None)
    assert values([out]) == {2}
    scaler.unscale([new], [out], None, scale_override=2)
    assert values([out]) == {64}
    scaler.unscale_with_stashed([new], [old], [out])
    assert values([out]) == {3}
    scaler.unscale_with_stashed([new], [old * INF], [out], scale_override=(8, 4, 2))
    assert not scaler.update_scale() and scaler.loss_scale() == 256
    scaler.unscale([new * INF], [out], None)
    assert scaler.update_scale() and scaler._has_overflow and scaler.loss_scale() == 64
    scaler.clear_overflow_state()
    assert not scaler.update_scale()
    assert pickle.loads(pickle.dumps(scaler)).__getstate__() == scaler.__getstate__()


def test_state_is_loaded_in_order_and_strangers_are_named(capsys):
    initialize(Sum(), num_losses=2)
    first, second = ({"loss_scale": value, "unskipped": 7} for value in (4.0, 8.0))
    amp.load_state_dict({"loss_scaler1": first, "loss_scaler0": second})
    assert amp.state_dict() == {"loss_scaler0": first, "loss_scaler1": second}
    with pytest.raises(RuntimeError, match="epoch"):
        amp.load_state_dict({"epoch": 3, "loss_scaler0": second})
    assert scale() == 8
    assert "loading 1 loss scalers, but amp has 2" in capsys.readouterr().out


def test_a_checkpoint_whose_scale_fell_to_zero_loads():
    initialize(Sum())
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 0.0, "unskipped": 0}})
    assert scale() > 0
