from functools import partial

import pytest
import torch

from apexjit.ops.group_norm import group_norm
from support.channels import EPS, channels_last, check, group_norm_oracle, leaves, parameters
from support.numerics import BF16, F16, F32, F64, assert_matches
from support.tensor_lists import laid_out

both_formats = pytest.mark.parametrize("arranged", [torch.clone, channels_last])


def ours(x, weight, bias, groups, silu):
    return group_norm(x, groups, weight, bias, EPS, "silu" if silu else "")


def compare(x, groups, weight_dtype=None, silu=True, **options):
    tensors = [x, *parameters(x.shape[1], x.device, weight_dtype or x.dtype)]
    function, oracle = (partial(f, groups=groups, silu=silu) for f in (ours, group_norm_oracle))
    return check(function, oracle, tensors, **options)


@pytest.mark.parametrize(
    ("shape", "groups", "arranged"),
    [
        ((2, 160, 5, 5), 16, channels_last),
        ((1, 6, 30, 30), 2, channels_last),
        ((2, 9, 2, 3, 4), 9, channels_last),
        ((3, 12, 5), 4, channels_last),
        ((2, 600), 1, torch.clone),
        ((3, 70, 7, 7), 5, torch.clone),
        ((1, 2, 4099), 1, torch.clone),
    ],
)
def test_any_shape(device, shape, groups, arranged):
    x = arranged(torch.randn(shape, device=device) * 2 + 0.5)
    assert compare(x, groups).stride() == x.stride()


@pytest.mark.parametrize(
    ("dtype", "weight_dtype"), [(F16, F32), (BF16, BF16), (BF16, F16), (F32, F16), (F64, F64)]
)
def test_dtypes(device, dtype, weight_dtype):
    x = channels_last(torch.randn(2, 16, 6, 6, device=device)).to(dtype)
    compare(x, 2, weight_dtype, silu=False)


@both_formats
def test_without_parameters(device, arranged):
    function, oracle = (partial(f, groups=2, silu=True) for f in (ours, group_norm_oracle))
    check(function, oracle, [arranged(torch.randn(2, 6, 4, 4, device=device)), None, None])


@both_formats
@pytest.mark.parametrize("layout", ["permuted", "offset", "gaps"])
def test_any_strides(device, arranged, layout):
    x = torch.randn(2, 6, 4, 4, device=device)
    compare(laid_out(x, layout), 2, grad_layout=arranged)
    compare(arranged(x), 2, grad_layout=partial(laid_out, layout=layout))


@both_formats
def test_variance_survives_a_large_mean(device, arranged):
    x = arranged(torch.randn(2, 6, 16, 16, device=device) + 1000)
    compare(x, 2, silu=False, precision=F16)


@both_formats
def test_constant_input_is_scaled_by_eps(device, arranged):
    function, oracle = (partial(f, groups=2, silu=False) for f in (ours, group_norm_oracle))
    x = arranged(torch.full((2, 6, 4, 4), 4.0, device=device))
    check(function, oracle, [x, None, None], precision=F16)


@pytest.mark.parametrize("shape", [(0, 6, 4, 4), (2, 6, 0)])
def test_empty_input(device, shape):
    x, weight, bias = leaves([torch.ones(shape, device=device), *parameters(6, device, F32)])
    y = ours(x, weight, bias, 2, True)
    y.sum().backward()
    assert y.shape == x.grad.shape == shape
    assert weight.grad.eq(0).all()
    assert bias.grad.eq(0).all()


@both_formats
def test_second_derivatives(device, arranged):
    def penalty_gradients(function, tensors):
        y = function(*tensors, groups=2, silu=True)
        (slope,) = torch.autograd.grad(y.sin().sum(), tensors[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), tensors)

    tensors = [arranged(torch.randn(2, 6, 4, 4, device=device)), *parameters(6, device, F32)]
    expected = penalty_gradients(group_norm_oracle, leaves(tensors, F64))
    for got, want in zip(penalty_gradients(ours, leaves(tensors)), expected, strict=True):
        assert_matches(got, want)


def test_per_sample_gradients(device):
    x, (weight, bias) = torch.randn(3, 1, 6, 4, device=device), parameters(6, device, F32)

    def gradients(function):
        loss = torch.func.grad(lambda w, x: function(x, w, bias, 2, True).sum())
        return torch.vmap(loss, (None, 0))(weight, x)

    assert_matches(gradients(ours), gradients(group_norm_oracle))


def test_groups_must_divide_the_channels(device):
    with pytest.raises(RuntimeError, match="6 channels cannot be divided into 4 groups"):
        ours(torch.ones(2, 6, 3, device=device), None, None, 4, False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "arranged"), [((2, 320, 96, 96), channels_last), ((300, 64, 7, 7), torch.clone)]
)
def test_large_inputs(kernel_device, arranged, shape):
    for _ in range(3):  # the last call is replayed
        compare(arranged(torch.randn(shape, device=kernel_device, dtype=BF16)), 32)


@pytest.mark.gpu
def test_two_billion_elements(kernel_device):
    x = torch.randn(130, 512, 512, 64, device=kernel_device, dtype=F16).movedim(-1, 1)
    weight, bias = parameters(64, kernel_device, F32)
    (x,), (last,) = leaves([x]), leaves([x[-1:]], F64)
    y, expected = ours(x, weight, bias, 32, True), group_norm_oracle(last, weight, bias, 32, True)
    y.backward(x.detach())
    expected.backward(last.detach())
    assert x.numel() > 2**31
    assert_matches(y[-1, :2], expected[0, :2])
    assert_matches(x.grad[-1, :2], last.grad[0, :2])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.torchscript
def test_a_trace_of_one_sample_serves_a_batch(device):
    x, (weight, bias) = torch.randn(3, 6, 4, device=device), parameters(6, device, F32)
    traced = torch.jit.trace(lambda x: ours(x, weight, bias, 2, True), x[:1])
    assert_matches(traced(x), group_norm_oracle(x.double(), weight, bias, 2, True))
