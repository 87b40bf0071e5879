import pytest
import torch
from torch import nn

from apex import fp16_utils
from support.numerics import F16, F32
from support.precision import INF, Sum, assert_same, network, values


def test_a_network_is_halved_but_for_its_affine_batch_norms():
    inner = nn.Sequential(*network(), nn.BatchNorm1d(8, affine=False))
    inner[1].weight.data.fill_(0.1)
    model = fp16_utils.network_to_half(inner)
    state = model.state_dict()
    assert [state[f"1.{key}"].dtype for key in ("0.weight", "4.running_var")] == [F16, F16]
    assert_same(state["1.1.weight"], torch.full((16,), 0.1))
    assert model(torch.randn(3, 8)).dtype is F16
    assert fp16_utils.BN_convert_float(inner.half())[1].running_mean.dtype is F32


def test_converting_a_module_casts_its_own_tensors_and_gradients():
    model = Sum()
    model(1).backward()
    assert fp16_utils.convert_module(model, F16) is None
    assert (model.weight.dtype, model.weight.grad.dtype) == (F16, F16)
    assert model.norm.weight.dtype is F32


def test_fp16_model_leaves_integer_inputs_alone():
    model = fp16_utils.FP16Model(nn.Embedding(3000, 2))
    assert_same(model(torch.tensor(2049)), model.network.weight[2049])
    assert fp16_utils.FP16Model(nn.Linear(2, 2))(torch.ones(2)).dtype is F16


@pytest.mark.parametrize("flat", [False, True])
def test_gradients_go_to_the_masters_and_weights_come_back(device, flat):
    model = fp16_utils.convert_network(Sum().to(device), F16)
    model.norm.bias.requires_grad_(False)
    params, masters = fp16_utils.prep_param_lists(model, flat_master=flat)
    assert len(params) == 3 and len(masters) == (1 if flat else 3)
    assert all(master.dtype is F32 and master.is_leaf for master in masters)
    assert values(master.grad for master in masters) == {0 if flat else None}
    optimizer = torch.optim.SGD(masters, lr=1)
    for without in [], ["spare"]:
        model.zero_grad()
        model(0.25, without).backward()
        fp16_utils.model_grads_to_master_grads(params, masters, flat_master=flat)
        optimizer.step()
        fp16_utils.master_params_to_model_params(params, masters, flat_master=flat)
    assert [values([param]) for param in params] == [{0.5}, {0.75}, {0.5}]


def test_a_static_scaler_scales_and_never_reports_overflow():
    scaler, x = fp16_utils.LossScaler(4), torch.ones(1, requires_grad=True)
    scaler.backward(x.sum())
    assert scaler.scale_gradient(None, (x.grad, None), None) == (16, None)
    x.grad.fill_(INF)
    scaler.update_scale(True)
    assert not scaler.has_overflow([x]) and scaler.loss_scale == 4


def test_a_dynamic_scaler_follows_its_window(device):
    scaler, seen = fp16_utils.DynamicLossScaler(4, scale_window=2), []
    x, unused = torch.ones(3, device=device), torch.ones(1)
    for grad in 1e30, 1, INF, 1, 1, float("nan"), -INF, INF, INF:
        x.grad = torch.tensor([0, 0, grad], dtype=F32, device=device)
        scaler.update_scale(scaler.has_overflow([unused, x]))
        seen.append(scaler.loss_scale)
    assert seen == [4, 8, 4, 4, 8, 4, 2, 1, 1]
    assert (scaler.cur_iter, scaler.last_overflow_iter) == (9, 8)
    assert not scaler.has_overflow([unused])


def test_to_python_float_takes_tensors_and_sequences():
    assert fp16_utils.to_python_float(torch.tensor([2.0])) == fp16_utils.to_python_float([2]) == 2
