import copy
import pickle

import pytest
import torch
from torch import nn

from apex import amp
from apex.optimizers import FusedSGD
from apex.parallel.LARC import LARC
from support.numerics import BF16, F32, assert_matches


def adapted(param, grad, lr, decay, clip, trust=0.02, eps=1e-8):
    param, grad = param.detach().double(), grad.double()
    if not (param.any() and grad.any()):
        return grad
    rate = trust * param.norm() / (grad.norm() + decay * param.norm() + eps)
    return (grad + decay * param) * (min(rate / lr, 1) if clip else rate)


def larc_of(param, **options):
    return LARC(torch.optim.SGD([param], **{"lr": 0.5, "weight_decay": 0.25} | options))


def trainable(*values):
    param = nn.Parameter(torch.tensor(values))
    param.grad = torch.ones_like(param)
    return param


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("clip", [True, False])
def test_each_gradient_gets_its_own_rate_and_decay_only_once(device, dtype, clip):
    sizes = (2049, 1, 1), (16, 100, 1), (5, 0, 1), (8, 1, 0), (0, 1, 1), (7, 1, 3)
    params = [nn.Parameter((torch.randn(n) * size).to(device, dtype)) for n, size, _ in sizes]
    for param, (_, _, size) in zip(params, sizes, strict=True):
        param.grad = torch.randn_like(param) * size
    unused = nn.Parameter(torch.ones(2, device=device))
    groups = [{"params": [unused, *params[:5]]}, {"params": params[5:], "weight_decay": 0}]
    decays, starts = [0.1] * 5 + [0], [param.detach().double().clone() for param in params]
    grads = [adapted(p, p.grad, 0.5, d, clip) for p, d in zip(params, decays, strict=True)]
    optimizer = LARC(torch.optim.SGD(groups, lr=0.5, weight_decay=0.1), clip=clip)
    optimizer.step()
    for param, start, grad in zip(params, starts, grads, strict=True):
        assert_matches(param.grad, grad)
        assert_matches(param, start - 0.5 * grad)
    assert unused.tolist() == [1, 1]
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0]


def test_a_failed_step_restores_the_decay():
    optimizer = larc_of(trainable(1.0))
    optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert optimizer.optim.param_groups[0]["weight_decay"] == 0.25


def test_a_closures_gradients_are_the_ones_adapted():
    optimizer = larc_of(param := trainable(3.0, 4.0))
    expected = param.detach() - 0.5 * adapted(param, 2 * param.detach(), 0.5, 0.25, True)

    def closure():
        optimizer.zero_grad(set_to_none=True)
        (loss := param.square().sum()).backward()
        return loss

    assert optimizer.step(closure) == 25
    assert_matches(param, expected)


@pytest.mark.filterwarnings("error")
def test_schedulers_drive_the_inner_optimizer():
    optimizer = larc_of(trainable(1.0), momentum=0.9)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1, total_steps=10)
    for _ in range(2):
        optimizer.step()
        scheduler.step()
    assert optimizer.optim.param_groups[0]["lr"] == 1


def test_a_rate_of_zero_during_warmup_changes_nothing(device):
    param = nn.Parameter(torch.ones(3, device=device))
    param.grad = torch.ones_like(param)
    larc_of(param, lr=0.0).step()
    assert param.tolist() == [1] * 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_state_is_the_inner_optimizers_and_copies_keep_it(duplicate):
    optimizer = larc_of(param := trainable(1.0), momentum=0.9)
    optimizer.add_param_group({"params": [trainable(2.0)]})
    optimizer.step()
    assert optimizer.state is optimizer.optim.state
    twin = duplicate(optimizer)
    twin.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    own = twin.param_groups[0]["params"][0]
    own.grad, param.grad = torch.ones(1), torch.ones(1)
    twin.step()
    optimizer.step()
    assert own is not param
    assert own == param


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("materialize", [True, False])
def test_under_amp_it_adapts_the_true_gradients(real_device, level, materialize):
    model = nn.Linear(2, 1, bias=False).to(real_device)
    start = nn.init.constant_(model.weight, 0.5).detach().double()
    inner = FusedSGD(
        model.parameters(), 0.5, weight_decay=0.25, materialize_master_grads=materialize
    )
    model, optimizer = amp.initialize(model, LARC(inner), opt_level=level, loss_scale=64)
    x = torch.tensor([[1.0, 2.0]], device=real_device)
    with amp.scale_loss(model(x).sum(), optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    assert_matches(model.weight, start - 0.5 * adapted(start, x, 0.5, 0.25, True))


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu():
    param = nn.Parameter(torch.ones(3, device="cuda"))
    param.grad = torch.ones_like(param)
    (optimizer := larc_of(param)).step()
    before = param.detach().clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (param < before).all()
