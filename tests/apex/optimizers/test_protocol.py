"""Every optimizer behaves as torch's do towards groups, schedulers, hooks, copies and loading."""

import copy
import io
import pickle

import pytest
import torch

from apex.optimizers import FusedAdagrad, FusedAdam, FusedLAMB, FusedSGD
from support.numerics import BF16, F16, F32, F64, assert_matches
from support.optimizers import (
    MAKERS,
    all_params,
    assert_same,
    give_grads,
    parameters,
    snapshot,
    train,
)
from support.tensor_lists import laid_out


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


def two_groups(params):
    return [{"params": params[:2]}, {"params": params[2:], "lr": 0.02}]


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


@pytest.mark.parametrize("dtype", [F32, F16, BF16, F64])
@pytest.mark.parametrize("saved_after", [0, 2])
def test_a_resumed_run_equals_an_unbroken_one(real_device, make, dtype, saved_after):
    unbroken = train(make(two_groups(parameters(real_device, dtype))), range(saved_after))
    weights, saved = through_a_file((all_params(unbroken), unbroken.state_dict()))
    resumed = make(two_groups(params := [torch.zeros_like(p) for p in all_params(unbroken)]))
    resumed.load_state_dict(saved)
    for param, weight in zip(params, weights, strict=True):
        param.data.copy_(weight)
    later = range(saved_after, 4)
    assert_same(snapshot(train(resumed, later)), snapshot(train(unbroken, later)))
    assert not params[0].equal(parameters(real_device, dtype)[0])


def test_loading_neither_changes_nor_shares_the_checkpoint(make):
    source = train(make(parameters("cpu")), range(2))
    before, target = snapshot(source), make(parameters("cpu"))
    target.load_state_dict(source.state_dict())
    train(target, range(2))
    assert_same(snapshot(source), before)


def test_state_of_the_users_own_survives_loading(make):
    optimizer = train(make(params := parameters("cpu")), [0])
    optimizer.state["epoch"], optimizer.state[params[0]]["visits"] = 3, 5
    optimizer.load_state_dict(optimizer.state_dict())
    train(optimizer, [1])
    assert (optimizer.state["epoch"], optimizer.state[params[0]]["visits"]) == (3, 5)


def test_load_hooks_see_tensors_at_full_precision():
    saved = train(FusedAdam(parameters("cpu", F16)), [0]).state_dict()
    optimizer, seen = FusedAdam(params := parameters("cpu", F16)), []
    optimizer.register_load_state_dict_pre_hook(lambda _, wrapped: wrapped["inner"])
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(dict(o.state[params[0]])))
    optimizer.load_state_dict({"inner": saved})
    assert_same(seen, [saved["state"][0]])


@pytest.mark.parametrize("make", [FusedAdam, FusedLAMB, FusedAdagrad])
def test_half_precision_state_loads_as_float32(make):
    optimizer = train(make(params := parameters("cpu", F16)), [0])
    saved = optimizer.state_dict()
    saved["state"] = {i: {k: v.half() for k, v in s.items()} for i, s in saved["state"].items()}
    optimizer.load_state_dict(saved)
    assert_same(optimizer.state[params[0]], {k: v.float() for k, v in saved["state"][0].items()})


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_continues_as_the_original_does(real_device, make, clone):
    original = make(two_groups(parameters(real_device, F16)))
    torch.optim.lr_scheduler.StepLR(original, 1)  # which patches `step`
    copied = clone(train(original, range(2)))
    assert_same(snapshot(train(copied, range(2, 4))), snapshot(train(original, range(2, 4))))


def test_parameters_that_join_later_are_updated(real_device, make):
    first, added, appended, _ = params = parameters(real_device, F16)
    optimizer = train(make([first]), [0])
    optimizer.add_param_group({"params": [added], "lr": 0.1})
    optimizer.param_groups[0]["params"].append(appended)
    train(optimizer, [1])
    moved = [not p.equal(old) for p, old in zip(params, parameters(real_device, F16), strict=True)]
    assert moved == [True, True, True, False]


def test_a_parameter_without_a_gradient_is_left_alone(real_device, make):
    optimizer = train(make(params := parameters(real_device)), [0])
    before = snapshot(optimizer)
    params[1].grad = None
    optimizer.step()
    assert_same(snapshot(optimizer)[1], before[1])
    optimizer.zero_grad(set_to_none=True)
    before = snapshot(optimizer)
    optimizer.step()
    assert_same(snapshot(optimizer)[:4], before[:4])


def test_an_empty_group_and_an_empty_last_parameter_change_nothing(real_device, make):
    plain = train(make(parameters(real_device)), range(2))
    params = [*parameters(real_device), torch.zeros(0, 3, device=real_device)]
    padded = train(make([{"params": []}, {"params": params}]), range(2))
    assert_same(params[:4], all_params(plain))
    padded.load_state_dict(padded.state_dict())


@pytest.mark.parametrize("make", [FusedAdam, FusedLAMB])
def test_groups_with_equal_options_step_as_they_would_apart(real_device, make):
    def run(alike):
        groups = [{"params": [p], "betas": [0.8, 0.9]} for p in parameters(real_device)]
        groups[1]["lr"], groups[2]["step"] = 0.5, 5
        if not alike:
            groups[3]["eps"] = 1.0000001e-6
        return snapshot(train(make([{"params": []}, *groups], eps=1e-6), range(2)))

    torch.testing.assert_close(run(alike=True), run(alike=False))
    assert [own["step"] for own in run(alike=True)[-4:]] == [2, 2, 7, 2]


def test_replaced_parameters_storage_layouts_and_state_are_noticed(real_device, make):
    plain = train(make(parameters(real_device)), range(4))
    optimizer = train(make(parameters(real_device)), range(2))
    params = optimizer.param_groups[0]["params"]
    params[0].data = laid_out(params[0].data, "permuted")
    old, params[1] = params[1], params[1].detach().clone()
    optimizer.state[params[1]] = optimizer.state.pop(old)
    optimizer.state[params[2]] = copy.deepcopy(optimizer.state[params[2]])
    for key, value in optimizer.state[params[3]].items():
        if torch.is_tensor(value):
            optimizer.state[params[3]][key] = laid_out(value, "offset")
    train(optimizer, range(2, 4))
    for got, wanted in zip(params, all_params(plain), strict=True):
        assert_matches(got, wanted)


def test_state_and_a_step_count_from_outside_are_honoured():
    source = train(FusedAdam(parameters("cpu")), range(3))
    optimizer = FusedAdam(params := [p.detach().clone() for p in all_params(source)])
    for param, state in reversed(list(zip(params, source.state.values(), strict=True))):
        optimizer.state[param].update(copy.deepcopy(state))
    optimizer.param_groups[0]["step"] = 3
    assert_same(snapshot(train(optimizer, [3])), snapshot(train(source, [3])))


def test_the_checkpoint_has_the_keys_of_apex():
    optimizer = FusedAdam([{"params": parameters("cpu")[:1]}, {"params": []}])
    keys = {"params", "lr", "bias_correction", "betas", "eps", "weight_decay"}
    assert optimizer.state_dict()["param_groups"][0].keys() == keys
    optimizer.load_state_dict(train(optimizer, range(2)).state_dict())
    saved = optimizer.state_dict()
    assert [group.keys() - keys for group in saved["param_groups"]] == [{"step"}, set()]
    assert repr(saved["param_groups"][0]["step"]) == "2"
    assert saved["state"][0].keys() == {"exp_avg", "exp_avg_sq"}


def test_a_scheduler_and_a_plain_number_both_set_the_rate(real_device, make):
    scheduled, by_hand = (make(parameters(real_device)) for _ in range(2))
    scheduler = torch.optim.lr_scheduler.StepLR(scheduled, 1, gamma=0.5)
    for step in range(3):
        by_hand.param_groups[0]["lr"] = 0.05 / 2**step
        train(by_hand, [step])
        train(scheduled, [step])
        scheduler.step()
    torch.testing.assert_close(snapshot(scheduled), snapshot(by_hand))


def test_hooks_run_once_around_a_closure_that_has_gradients_enabled(make):
    optimizer, events = make(params := parameters("cpu")), []
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append("after"))

    def closure():
        events.append("closure")
        params[0].sum().backward()
        return 7

    with torch.no_grad():
        assert optimizer.step(closure) == 7
    assert events == ["before", "closure", "after"]
    assert not params[0].equal(parameters("cpu")[0])


def test_a_compiled_step_equals_an_eager_one(make):
    eager, compiled = (make(parameters("cpu")) for _ in range(2))
    compiled.step = torch.compile(compiled.step, backend="eager")
    assert_same(snapshot(train(compiled, range(2))), snapshot(train(eager, range(2))))


@pytest.mark.parametrize("make", [FusedAdam, FusedSGD])
@pytest.mark.parametrize("default", [False, True])
@pytest.mark.parametrize("keyword", [None, False, True])
def test_zero_grad_follows_its_keyword_and_else_set_grad_none(make, default, keyword):
    optimizer = make(params := parameters("cpu"), lr=0.1, set_grad_none=default)
    (grad,) = torch.autograd.grad(params[0].square().sum(), params[0], create_graph=True)
    params[0].grad = grad
    optimizer.zero_grad(**({} if keyword is None else {"set_to_none": keyword}))
    if default if keyword is None else keyword:
        assert params[0].grad is None
    else:
        assert params[0].grad is grad
        assert not grad.any()
        assert not grad.requires_grad
    assert params[1].grad is None


def sparse_gradient(optimizer, param):
    param.grad = param.grad.to_sparse()


def rate_as_text(optimizer, param):
    optimizer.param_groups[1]["lr"] = "0.1"


def resized_without_its_state(optimizer, param):
    param.grad, param.data = None, param.data[:1]
    param.grad = torch.ones_like(param)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(sparse_gradient, "sparse"), (rate_as_text, "lr is"), (resized_without_its_state, "elements")],
)
def test_a_fault_in_the_last_group_stops_the_whole_step(real_device, make, spoil, message):
    optimizer = train(make(two_groups(params := parameters(real_device))), [0])
    spoil(optimizer, params[-1])
    before = snapshot(optimizer)
    with pytest.raises((RuntimeError, ValueError), match=message):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_a_bad_group_is_not_added():
    optimizer = FusedAdam((params := parameters("cpu"))[:1])
    with pytest.raises(ValueError, match="betas"):
        optimizer.add_param_group({"params": params[1:], "betas": 0.9})
    give_grads(params, 0)
    optimizer.step()
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("option", ["maximize", "amsgrad"])
def test_a_checkpoint_that_asks_for_another_update_is_refused(option):
    saved = train(torch.optim.AdamW(parameters("cpu"), **{option: True}), [0]).state_dict()
    with pytest.raises(ValueError, match=f"{option}=True"):
        (optimizer := FusedAdam(parameters("cpu"))).load_state_dict(saved)
    assert not optimizer.state
