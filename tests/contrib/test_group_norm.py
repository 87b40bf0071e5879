import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn

import group_norm_cuda
import group_norm_v2_cuda
from apex.contrib.group_norm import GroupNorm, group_norm
from support.channels import EPS, channels_last, check, group_norm_oracle, leaves, parameters
from support.numerics import BF16, F16, F32, F64, assert_matches

oracle = partial(group_norm_oracle, groups=2, silu=True)


def inputs(device, dtype=F32, mean=0.5):
    x = channels_last(torch.randn(2, 6, 4, 4, device=device) + mean)
    return [x.to(dtype), *parameters(6, device, dtype)]


def calling(layer):
    return lambda x, w, b: torch.func.functional_call(layer, {"weight": w, "bias": b}, x)


def test_starts_and_saves_as_torchs_does():
    layer = GroupNorm(2, 6, dtype=F16, act="Swish")
    torch.testing.assert_close(layer.state_dict(), nn.GroupNorm(2, 6, dtype=F16).state_dict())
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert repr(twin) == "GroupNorm(2, 6, eps=1e-05, affine=True, act=swish)"


@pytest.mark.parametrize("act", [None, "", "silu", "SWISH"])
def test_activation(real_device, act):
    expected = partial(oracle, silu=bool(act))
    check(calling(GroupNorm(2, 6, act=act)), expected, inputs(real_device))


def test_without_parameters(real_device):
    layer = GroupNorm(2, 6, affine=False, act="silu")
    assert not layer.state_dict()
    check(layer, lambda x: oracle(x, None, None), inputs(real_device)[:1])


def test_wrong_options_raise():
    with pytest.raises(ValueError, match="act is 'gelu'"):
        GroupNorm(2, 6, act="gelu")
    with pytest.raises(ValueError, match="divisible"):
        GroupNorm(4, 6)


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_autocast_keeps_the_inputs_dtype(real_device, dtype):
    x = inputs(real_device, dtype)[0]
    with torch.autocast(real_device.type, BF16):
        y = GroupNorm(2, 6, device=real_device)(x)
    assert y.dtype == dtype
    assert_matches(y, oracle(x.double(), None, None, silu=False))


@pytest.mark.parametrize(
    "backend",
    ["aot_eager", pytest.param("inductor", marks=[pytest.mark.compiler, pytest.mark.slow])],
)
def test_compiles_to_one_graph(real_device, backend):
    function = partial(group_norm.cuda_group_norm_nhwc_one_pass, G=2, eps=EPS, act="silu")
    compiled = torch.compile(
        lambda x, w, b: function(x, weight=w, bias=b), fullgraph=True, backend=backend
    )
    y = check(compiled, oracle, inputs(real_device))
    assert y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "function",
    [
        group_norm.cuda_group_norm_nhwc_one_pass,
        group_norm.cuda_group_norm_nhwc_two_pass,
        group_norm.cuda_group_norm_v2_nhwc,
        group_norm.torch_group_norm,
        lambda *args: group_norm.group_norm_nhwc_fprop(*args)[0],
        lambda *args: torch.ops.apex.group_norm_nhwc_fprop(*args)[0],
    ],
)
def test_functions(real_device, function):
    check(lambda x, w, b: function(x, 2, w, b, EPS, "silu"), oracle, inputs(real_device))


def through_torch_ops(dy, x, w, b):
    y, sums = torch.ops.apex.group_norm_nhwc_fprop(x, 2, w, b, EPS, "silu")
    return y, sums, torch.ops.apex.group_norm_nhwc_bprop(dy, sums, x, 2, w, b, EPS, "silu")


def through_first_module(dy, x, w, b):
    y, sums = group_norm_cuda.forward(x, 2, w, b, EPS, 2, True)
    return y, sums, group_norm_cuda.backward(dy, sums, x, 2, w, b, EPS, 2, True)


def through_second_module(dy, x, w, b):
    sums = x.new_empty(8, dtype=F32)
    y = group_norm_v2_cuda.gn(x, w, b, EPS, True, 2, mean_var_out=sums)
    return y, sums, group_norm_v2_cuda.gn_bwd(dy, x, w, b, sums, EPS, True, 2)


@pytest.mark.parametrize("passes", [through_torch_ops, through_first_module, through_second_module])
@pytest.mark.parametrize(("dtype", "mean"), [(F16, 0.5), (F32, 1000)])
def test_bare_passes(device, passes, dtype, mean):
    tensors = inputs(device, dtype, mean)
    dy, wide = torch.randn_like(tensors[0]), leaves(tensors, F64)
    y, sums, gradients = passes(dy, *tensors)
    expected, groups = oracle(*wide), wide[0].reshape(4, -1)
    assert sums.dtype == F32
    assert_matches(sums, torch.stack([groups.mean(1), groups.square().mean(1)], 1).flatten())
    wanted = expected, *torch.autograd.grad(expected, wide, dy.double())
    for got, want in zip((y, *gradients), wanted, strict=True):
        assert got.dtype == dtype
        assert_matches(got, want, F16)


def test_torch_ops_compile(real_device):
    tensors = inputs(real_device)
    dy = torch.randn_like(tensors[0])
    compiled = torch.compile(through_torch_ops, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(dy, *tensors), through_torch_ops(dy, *tensors))


def test_bare_backward_refuses_a_graph():
    tensors = inputs("cpu")
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        through_torch_ops(*leaves(tensors[:1]), *tensors)
