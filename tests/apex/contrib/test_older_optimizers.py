import inspect

import pytest
import torch

from apex import optimizers
from apex.contrib.optimizers import FP16_Optimizer, FusedAdam, FusedLAMB
from apex.contrib.optimizers.fused_sgd import FusedSGD
from support.numerics import F16, F32, assert_matches
from support.optimizers import all_params, assert_same, parameters, snapshot, train, values
from support.tensor_lists import doubles


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(("limit", "norms_given"), [(0, False), (0.5, False), (0.5, True)])
def test_adam_unscales_clips_and_counts_for_each_parameter(device, inside, limit, norms_given):
    params, outputs = parameters(device), values(0, device, F16)
    groups = [{"params": []}, {"params": params}]
    options = {"eps": 0.01, "eps_inside_sqrt": inside, "weight_decay": 0.1, "max_grad_norm": limit}
    optimizer = FusedAdam(groups, lr=0.05, **options)
    wanted = [(p, 0, 0, 0) for p in doubles(params)]
    for step in range(3):
        grads = values(step, device, F16)
        grads[1] = grads[1] if step else None
        norm = sum(g.double().square().sum().item() for g in grads if g is not None) ** 0.5
        norms = [0.0, norm] if norms_given else None
        optimizer.step(grads=[[], grads], output_params=[[], outputs], scale=4, grad_norms=norms)
        divisor = 4 * max(1, (norm / 4 + 1e-6) / limit) if limit else 4
        for i, (p, m, v, t) in enumerate(wanted):
            if grads[i] is not None:
                g, t = grads[i].double() / divisor, t + 1
                m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
                spread = (v + 0.01).sqrt() if inside else v.sqrt() + 0.01
                p = p - 0.05 * (1 - 0.999**t) ** 0.5 / (1 - 0.9**t) * (m / spread + 0.1 * p)
                wanted[i] = p, m, v, t
    for param, output, (p, _, _, t) in zip(params, outputs, wanted, strict=True):
        assert_matches(param, p)
        assert_matches(output, p)
        assert optimizer.state[param]["step"] == t


@pytest.mark.parametrize("make", [FusedAdam, FusedSGD])
def test_float32_outputs_are_written_from_a_flat_list(device, make):
    params, outputs = parameters(device), values(0, device, F32)
    make(params, lr=0.1).step(grads=iter(values(1, device)), output_params=outputs)
    assert_same(outputs, params)
    assert not params[0].equal(parameters(device)[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grads": values(0, "cpu")[:3]}, r"lengths \[4\], not \[3\]"),
        ({"output_params": [torch.ones(3)] * 4}, r"\[3\] for a parameter of \[5, 8\]"),
        ({"grad_norms": [1.0, 1.0]}, "one for each group"),
    ],
)
def test_bad_arguments_change_nothing(arguments, message):
    before = snapshot(optimizer := train(FusedAdam(parameters("cpu")), [0]))
    with pytest.raises(ValueError, match=message):
        optimizer.step(**arguments)
    assert_same(snapshot(optimizer), before)


def test_sgd_and_lamb_agree_with_todays(device):
    sgd = FusedSGD(parameters(device), lr=0.1, momentum=0.9)
    for step in range(2):
        sgd.step(grads=[[4 * grad for grad in values(step, device)]], scale=4.0)
    todays = train(optimizers.FusedSGD(parameters(device), lr=0.1, momentum=0.9), range(2))
    torch.testing.assert_close(all_params(sgd), all_params(todays))
    lambs = (make(parameters(device)) for make in (FusedLAMB, optimizers.FusedLAMB))
    assert_same(*(snapshot(train(lamb, range(2))) for lamb in lambs))
    assert "use_nvlamb" not in inspect.signature(FusedLAMB).parameters


def test_the_wrapper_has_its_name_of_2019_too():
    assert optimizers.FP16_Optimizer is FP16_Optimizer


@pytest.mark.parametrize("spoiled", ["grads", "output_params"])
def test_after_a_refused_step_the_next_is_still_the_first(spoiled):
    optimizer = FusedSGD([param := torch.ones(3)], lr=1, momentum=0.9, dampening=0.5)
    good = {"grads": [torch.ones(3)], "output_params": [torch.ones(3)]}
    with pytest.raises(RuntimeError, match="int64"):
        optimizer.step(**good | {spoiled: [torch.ones(3, dtype=torch.int64)]})
    optimizer.step(**good)
    assert param.tolist() == [0] * 3
