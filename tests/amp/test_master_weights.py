import copy
import itertools
import pickle
import warnings

import pytest
import torch
from torch import nn

from apex import amp
from support.numerics import BF16, F16, F32
from support.precision import (
    INF,
    Sum,
    assert_same,
    backward,
    gradients,
    initialize,
    network,
    train,
    values,
)


def step(model, optimizer, slope=0.25):
    optimizer.zero_grad()
    backward(model(slope), optimizer)
    optimizer.step()


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_updates_too_small_for_16_bits_add_up(real_device, dtype):
    model, optimizer = initialize(Sum().to(real_device), lr=2**-11, half_dtype=dtype)
    for _ in range(32):
        step(model, optimizer)
    assert model.weight.dtype is dtype and values([model.weight]) == {1 - 2**-8}


def test_masters_exist_from_the_start():
    model, optimizer = initialize(Sum())
    assert {param.dtype for param in amp.master_params(optimizer)} == {F32}
    optimizer.step(closure=None)
    assert values([model.weight]) == {1}
    with pytest.raises(RuntimeError, match="closure"):
        optimizer.step(lambda: 0)


def test_zero_grad_zeroes_the_model_and_drops_the_masters_gradients():
    model, optimizer = initialize(Sum())
    backward(model(0.25), optimizer)
    optimizer.zero_grad()
    assert values(param.grad for param in model.parameters()) == {0}
    assert next(amp.master_params(optimizer)).grad is None
    optimizer.zero_grad(set_to_none=True)
    assert values(param.grad for param in model.parameters()) == {None}


@pytest.mark.parametrize("moment", ["before backward", "before step"])
def test_a_half_weight_written_through_data_wins(device, moment):
    model, optimizer = initialize(Sum().to(device))
    step(model, optimizer)
    if moment == "before backward":
        model.weight.data.clamp_(max=0.5)
    backward(model(0.25), optimizer)
    if moment == "before step":
        model.weight.data = torch.full_like(model.weight, 0.5)
    optimizer.step()
    assert (values([model.weight]), values([model.spare])) == ({0.25}, {0.5})


def test_a_master_written_through_data_wins_over_an_untouched_half(device):
    model, optimizer = initialize(Sum().to(device))
    backward(model(0.25), optimizer)
    for param in optimizer.param_groups[0]["params"]:
        param.data.mul_(0.5)
    assert values([model.state_dict()["weight"]]) == {0.5}
    optimizer.step()
    assert values([model.weight]) == {0.25}


def test_swapping_weights_for_a_checkpoint_and_back_loses_nothing():
    model, optimizer = initialize(network(), lr=0.1)
    train(model, optimizer, range(2))
    before, backup = model.state_dict(), model[0].weight.data.clone()
    model[0].weight.data.fill_(2)
    assert values([model.state_dict()["0.weight"]]) == {2}
    model[0].weight.data.copy_(backup)
    assert_same(model.state_dict(), before)


def test_a_model_loaded_in_mid_run_replaces_the_masters(device):
    model, optimizer = initialize(Sum().to(device))
    step(model, optimizer)
    model.load_state_dict({"weight": torch.full((8,), 3.0001)}, strict=False)
    step(model, optimizer)
    assert values([next(amp.master_params(optimizer))]) == values([torch.tensor(3.0001) - 0.25])


def snapshot(model, optimizer):
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}
    return {**state, "amp": amp.state_dict()}


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["initialize", "model", "optimizer", "amp"]))
)
def test_loading_works_in_any_order(order, tmp_path):
    model, optimizer = initialize(network(), optimizer=torch.optim.Adam, lr=0.01)
    train(model, optimizer, range(2))
    parts = {"model": model, "optimizer": optimizer, "amp": amp}
    torch.save({name: part.state_dict() for name, part in parts.items()}, tmp_path / "saved")
    train(model, optimizer, range(2, 4))
    unbroken = snapshot(model, optimizer)
    amp._amp_state.reset()

    saved, model = torch.load(tmp_path / "saved", weights_only=True), network()
    optimizer = torch.optim.Adam(model.parameters())
    parts = {"model": model, "optimizer": optimizer, "amp": amp}
    for name in order:
        if name == "initialize":
            amp.initialize(model, optimizer, opt_level="O2")
        else:
            parts[name].load_state_dict(saved[name])
    train(model, optimizer, range(2, 4))
    assert_same(snapshot(model, optimizer), unbroken)


@pytest.mark.parametrize("order", ["optimizer model thaw", "thaw model optimizer"])
def test_a_parameter_that_starts_frozen_resumes_in_full_precision(order):
    model, optimizer = initialize(network(), optimizer=torch.optim.Adam, lr=0.01)
    train(model, optimizer, range(2))
    frozen = network().requires_grad_(False)
    frozen, other = initialize(frozen, optimizer=torch.optim.Adam)
    actions = {
        "thaw": frozen.requires_grad_,
        "model": lambda: frozen.load_state_dict(model.state_dict()),
        "optimizer": lambda: other.load_state_dict(optimizer.state_dict()),
    }
    for name in order.split():
        actions[name]()
    assert_same(snapshot(frozen, other), snapshot(model, optimizer))


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_model_copied_with_its_optimizer_goes_on_after_initialize(dtype, clone):
    options = {"half_dtype": dtype, "loss_scale": 8}
    original = initialize(network(), optimizer=torch.optim.Adam, lr=0.01, **options)
    train(*original, range(2))
    twin = amp.initialize(*clone(original), opt_level="O2", **options)
    for run in original, twin:
        train(*run, range(2, 4))
    assert_same(snapshot(*twin), snapshot(*original))


def test_a_checkpoint_has_the_masters_of_the_newest_optimizer():
    model, replaced = network(), []
    for _ in range(4):
        model, optimizer = initialize(model, half_dtype=BF16, lr=0.1)
        train(model, optimizer, range(1))
        assert_same(model.state_dict()["0.weight"], next(amp.master_params(optimizer)))
        replaced.append(optimizer)


def test_a_layer_added_later_saves_and_loads_its_masters():
    def extended():
        model, optimizer = initialize(network(), lr=0.1)
        optimizer.add_param_group({"params": model.append(nn.Linear(8, 8).half())[-1].parameters()})
        return model, optimizer

    (model, optimizer), (other, other_optimizer) = extended(), extended()
    train(model, optimizer, range(2))
    other.load_state_dict(model.state_dict())
    assert_same(list(amp.master_params(other_optimizer)), list(amp.master_params(optimizer)))


def test_the_resume_recipe_of_bert_works():
    model, optimizer = initialize(Sum())
    model.load_state_dict(Sum().state_dict() | {"weight": torch.zeros(8)})
    optimizer._lazy_init_maybe_master_weights()
    optimizer._amp_stash.lazy_init_called = True
    optimizer.load_state_dict(optimizer.state_dict())
    for param in amp.master_params(optimizer):
        param.data.fill_(5)
    step(model, optimizer)
    assert values(model.parameters()) == {4.75}


def test_the_stash_lists_parameters_as_scripts_expect():
    model = Sum()
    groups = [{"params": [model.norm.bias, model.spare]}, {"params": [model.weight]}]
    _, optimizer = amp.initialize(model, torch.optim.SGD(groups, lr=1), opt_level="O2")
    stash, (bias, spare, weight) = optimizer._amp_stash, amp.master_params(optimizer)
    assert stash.fp16_groups == [[model.spare], [model.weight]]
    assert stash.fp32_from_fp16_groups == [[spare], [weight]]
    assert stash.fp32_from_fp32_groups == [[bias], []]
    assert stash.all_fp16_params == [model.spare, model.weight]
    assert stash.all_fp32_from_fp16_params == [spare, weight]
    assert stash.all_fp32_from_fp32_params == [model.norm.bias]
    weight.data.fill_(2)
    optimizer._master_params_to_model_params()
    assert values([model.weight]) == {2}


def test_parameters_added_or_thawed_later_get_masters():
    model = Sum()
    model.spare.requires_grad_(False)
    extra = nn.Parameter(torch.ones(2, dtype=F16))
    _, optimizer = amp.initialize(model, torch.optim.SGD([model.spare], lr=1), opt_level="O2")
    optimizer.add_param_group({"params": model.weight, "lr": 2})
    with pytest.raises(ValueError, match="more than one"):
        optimizer.add_param_group({"params": model.weight})
    optimizer.param_groups[0]["params"].append(extra)
    model.spare.requires_grad_()
    backward(model(0.25) + 0.25 * extra.float().sum(), optimizer)
    assert gradients(optimizer) == {0.25}
    assert [param.dtype for param in amp.master_params(optimizer)] == [F32] * 3
    optimizer.step()
    assert (values([model.spare, extra]), values([model.weight])) == ({0.75}, {0.5})


def test_masters_follow_a_new_layout_and_name_a_new_dtype():
    model, optimizer = initialize(nn.Conv2d(4, 4, 3, bias=False), loss_scale=1)
    before = model.state_dict()["weight"]
    model.to(memory_format=torch.channels_last)
    backward(model.weight.float().sum(), optimizer)
    optimizer.step()
    (master,) = amp.master_params(optimizer)
    assert master.stride() == model.weight.stride()
    assert_same(master.detach(), before - 1)
    model.float()
    with pytest.raises(RuntimeError, match=r"became torch\.float32"):
        optimizer.step()


@pytest.mark.gpu
def test_masters_follow_the_model_between_devices():
    model, optimizer = initialize(network(), lr=0.1)
    train(model.cuda(), optimizer, range(2))
    on_gpu = model.state_dict()
    assert_same(model.cpu().state_dict()["0.weight"], on_gpu["0.weight"].cpu())
    train(model.cuda(), optimizer, range(1))


@pytest.mark.parametrize("scheduler_first", [True, False])
def test_schedulers_and_hooks_see_an_ordinary_optimizer(scheduler_first):
    model = Sum()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    if not scheduler_first:
        amp.initialize(model, optimizer, opt_level="O2")
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    if scheduler_first:
        amp.initialize(model, optimizer, opt_level="O2")
    optimizer.register_step_post_hook(lambda o, *_: o.param_groups[0]["params"][1].data.zero_())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for slope in INF, 0.25:
            step(model, optimizer, slope)
            scheduler.step()
    assert (values([model.weight]), values([model.spare])) == ({0.875}, {0})


class Wrapper:
    """Like the copies of LARC that scripts carry."""

    def __init__(self, optim):
        self.optim, self.state = optim, optim.state
        self.step, self.zero_grad = optim.step, optim.zero_grad
        self.add_param_group, self.param_groups = optim.add_param_group, optim.param_groups


@pytest.mark.parametrize("wrapped_first", [True, False])
def test_an_optimizer_may_be_wrapped_before_or_after(wrapped_first):
    model = Sum()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    _, optimizer = amp.initialize(
        model, Wrapper(optimizer) if wrapped_first else optimizer, opt_level="O2"
    )
    optimizer = optimizer if wrapped_first else Wrapper(optimizer)
    for slope in INF, 0.25:
        step(model, optimizer, slope)
    assert values([model.weight]) == {0.75}


def test_tied_weights_share_one_master_and_resume():
    def tied():
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        model[1].weight = model[0].weight
        return initialize(model, lr=0.1)

    (model, optimizer), (other, other_optimizer) = tied(), tied()
    train(model, optimizer, range(2))
    other.load_state_dict(model.state_dict())
    assert_same(list(amp.master_params(other_optimizer)), list(amp.master_params(optimizer)))
    assert len(optimizer._amp_stash.all_fp16_params) == 3
