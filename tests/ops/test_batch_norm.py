from functools import partial

import pytest
import torch

from apexjit.ops import channels
from apexjit.ops.batch_norm import batch_norm
from apexjit.runtime import backend, forced_backend
from apexjit.runtime.backend import FallbackWarning, KernelError
from support.channels import (
    EPS,
    batch_norm_oracle,
    by_channel,
    channels_last,
    check,
    leaves,
    parameters,
)
from support.numerics import BF16, F16, F32, F64, assert_matches
from support.tensor_lists import laid_out

both_formats = pytest.mark.parametrize("arranged", [torch.clone, channels_last])


def train(x, z, weight, bias, running=(None, None), activation="", momentum=0.25):
    return batch_norm(x, z, weight, bias, *running, EPS, True, momentum, None, 1, activation)


def inputs(shape, device, dtype=F32, weight_dtype=None, residual=False):
    x = (torch.randn(shape, device=device) * 2 + 0.5).to(dtype)
    z = torch.randn_like(x) if residual else None
    return [x, z, *parameters(shape[1], device, weight_dtype or dtype)]


@pytest.mark.parametrize(
    ("shape", "arranged"),
    [
        *[((7, width), torch.clone) for width in (1, 96, 192, 768)],
        ((2, 65, 10, 10), channels_last),
        ((3, 3, 31, 33), channels_last),
        ((1, 2, 4099), torch.clone),
        ((5, 70, 7, 7), torch.clone),
        ((70, 5, 1, 2), torch.clone),
        ((2, 4, 3, 5, 7), channels_last),
    ],
)
def test_any_shape(device, shape, arranged):
    x, *others = inputs(shape, device)
    running = torch.ones(shape[1], device=device), torch.full(shape[1:2], 2.0, device=device)
    y = check(partial(train, running=running), batch_norm_oracle, [arranged(x), *others])
    assert y.stride() == arranged(x).stride()
    assert_matches(running[0], 0.75 + by_channel(x).mean(1) / 4)
    assert_matches(running[1], 1.5 + by_channel(x).var(1) / 4)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype"), [(F16, F32), (BF16, F32), (F16, F16), (F32, BF16), (F64, F64)]
)
def test_dtypes(device, dtype, weight_dtype):
    check(train, batch_norm_oracle, inputs((4, 6, 8, 8), device, dtype, weight_dtype))


@both_formats
@pytest.mark.parametrize(("residual", "relu"), [(True, False), (False, True), (True, True)])
def test_residual_and_relu_in_both_formats(device, arranged, residual, relu):
    x, *others = inputs((3, 5, 4, 4), device, residual=residual)
    function = partial(train, activation="relu" if relu else "")
    check(function, batch_norm_oracle, [arranged(x), *others], relu)


def test_without_parameters(device):
    check(train, batch_norm_oracle, [torch.randn(3, 5, 4, 4, device=device), None, None, None])


@pytest.mark.parametrize("layout", ["permuted", "offset", "gaps"])
def test_any_strides(device, layout):
    tensors = [laid_out(t, layout) for t in inputs((3, 5, 4, 4), device, residual=True)]
    running = [laid_out(torch.zeros(5, device=device), layout) for _ in range(2)]
    function = partial(train, activation="relu", running=running)
    check(function, batch_norm_oracle, tensors, True, grad_layout=channels_last)
    assert_matches(running[1], by_channel(tensors[0]).var(1) / 4)


@both_formats
def test_variance_survives_a_large_mean(device, arranged):
    x = arranged(torch.randn(4, 3, 24, 24, device=device) + 1e4)
    for name in "auto", backend._backend:  # small inputs go to torch's operator by default
        running = torch.zeros(2, 3, device=device)
        with forced_backend(name):
            train(x, None, *parameters(3, device, F32), running, momentum=1.0)
        assert_matches(running[1], by_channel(x).var(1), F16)


def test_relu_lets_a_nan_through(device):
    x, *others = inputs((3, 5, 4, 4), device)
    x[0, 2, 0, 0] = torch.inf
    y = train(x, *others, activation="relu")
    assert y[:, 2].isnan().all()
    assert y[:, :2].isfinite().all()


@pytest.mark.parametrize("shape", [(0, 5, 4, 4), (3, 5, 0), (0, 5)])
def test_empty_batch_changes_nothing(device, shape):
    x, z, weight, bias = leaves(inputs(shape, device, residual=True))
    running = torch.ones(2, 5, device=device)
    y = train(x, z, weight, bias, running, "relu")
    y.sum().backward()
    assert y.shape == x.grad.shape == z.grad.shape == shape
    assert running.eq(1).all()
    assert weight.grad.eq(0).all()
    assert bias.grad.eq(0).all()


def test_second_derivatives(device):
    def penalty_gradients(function, tensors):
        (slope,) = torch.autograd.grad(
            function(*tensors).sin().sum(), tensors[0], create_graph=True
        )
        return torch.autograd.grad(slope.square().sum(), tensors)

    tensors, running = inputs((3, 5, 4, 4), device, residual=True), torch.zeros(2, 5, device=device)
    ours = penalty_gradients(partial(train, running=running, activation="relu"), leaves(tensors))
    expected = penalty_gradients(lambda *t: batch_norm_oracle(*t).relu(), leaves(tensors, F64))
    for got, want in zip(ours, expected, strict=True):
        assert_matches(got, want)
    assert_matches(running[0], by_channel(tensors[0]).mean(1) / 4)  # updated once


def test_a_refused_kernel_falls_back_with_a_warning(monkeypatch):
    class Refusing:
        def __getattr__(self, name):
            raise KernelError("refused in a test of batch norm")

    monkeypatch.setattr(channels, "_kernels", Refusing())
    monkeypatch.setattr("apexjit.ops.channel_norm.use_kernels", lambda x: True)
    monkeypatch.setattr(backend, "_warned", set())
    function = partial(train, activation="relu", momentum=torch.tensor(0.5))
    with backend.forced_backend("auto"), pytest.warns(FallbackWarning, match="refused"):
        check(function, batch_norm_oracle, inputs((3, 5, 4), "cpu", residual=True), True)


@pytest.mark.parametrize(
    ("index", "wrong", "error", "message"),
    [
        (0, torch.ones(5), ValueError, "batch and a channel"),
        (0, torch.ones(3, 4, 2), RuntimeError, "has 4 channels"),
        (0, torch.ones(3, 5, 2, dtype=torch.int32), RuntimeError, "floating-point"),
        (0, torch.ones(1, 5, 1), ValueError, "more than 1 value"),
        (1, torch.ones(1, 5, 2), RuntimeError, r"z must be \[3, 5, 2\]"),
        (3, torch.ones(4), RuntimeError, r"per-channel tensor is \[4\]"),
    ],
)
def test_wrong_arguments_raise(device, index, wrong, error, message):
    tensors = inputs((3, 5, 2), device)
    tensors[index] = wrong.to(device)
    with pytest.raises(error, match=message):
        train(*tensors)


@pytest.mark.gpu
def test_the_count_sent_to_other_ranks_is_exact(kernel_device):
    x, layout = channels.arrange(torch.ones(2**24 + 1, 1, device=kernel_device), 1)
    moments = channels.merge_moments(channels.partial_moments(x, layout, True), 1, True)
    assert moments[0, 0, 0].item() == 2**24 + 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "arranged"), [((9, 65, 100, 100), channels_last), ((33, 320, 48, 48), torch.clone)]
)
def test_large_inputs_repeat_exactly(kernel_device, arranged, shape):
    x, *others = inputs(shape, kernel_device, F16, F32, residual=True)
    function = partial(train, activation="relu")
    runs = []
    for _ in range(2):
        tensors = leaves([arranged(x), *others])
        y = function(*tensors)
        runs.append([y, *torch.autograd.grad(y, tensors, x)])
    assert all(map(torch.equal, *runs))
    for _ in range(3):  # the later calls are replayed
        x, z, *rest = inputs((5, *shape[1:]), kernel_device, F16, F32, residual=True)
        check(function, batch_norm_oracle, [arranged(x), arranged(z), *rest], True)


@pytest.mark.gpu
@pytest.mark.parametrize("last", [False, True])
def test_two_billion_elements(kernel_device, last):
    """Copies of one sample have its statistics, so each must get its results."""
    one, _, weight, bias = inputs((1, 64, 64, 64), kernel_device, F16, F32)
    one, grad = (channels_last(t) if last else t for t in (one, torch.randn_like(one)))
    (x,), (wide,) = leaves([torch.cat([one] * 8200)]), leaves([one], F64)
    y, expected = train(x, None, weight, bias), batch_norm_oracle(wide, None, weight, bias)
    y.backward(torch.cat([grad] * 8200))
    expected.backward(grad.double())
    assert x.numel() > 2**31
    assert_matches(y[-1:], expected)
    assert_matches(x.grad[-1:], wide.grad)
