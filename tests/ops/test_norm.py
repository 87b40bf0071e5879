import itertools

import pytest
import torch

from apexjit.ops import norm
from support.numerics import BF16, F16, F32, F64, FLOATS, assert_matches
from support.tensor_lists import laid_out

EPS = 1e-5
both_norms = pytest.mark.parametrize("rms", [False, True], ids=["layer", "rms"])
lean_or_not = pytest.mark.parametrize("lean", [False, True], ids=["plain", "lean"])


def oracle(x, weight, bias, rms):
    centred = x if rms else x - x.mean(-1, keepdim=True)
    y = centred * (centred.square().mean(-1, keepdim=True) + EPS).rsqrt()
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def inputs(rows, width, device, rms, dtype=F32, weight_dtype=None):
    x = torch.randn(rows, width, device=device) * 2 + 0.5
    weight = (torch.rand(width, device=device) + 0.5) * torch.randn(width, device=device).sign()
    bias = torch.randn(width, device=device) / 4
    weight_dtype = weight_dtype or dtype
    return x.to(dtype), weight.to(weight_dtype), None if rms else bias.to(weight_dtype)


def leaves(tensors, dtype=None):
    return [None if t is None else t.detach().to(dtype).requires_grad_() for t in tensors]


def check(tensors, rms, precision=None, grad_layout="contiguous", **options):
    """Compare the output and every gradient with the oracle's, and return the output."""
    ours, wide = leaves(tensors), leaves(tensors, F64)
    x, weight, bias = ours
    y = norm.normalize(x, x.shape[-1:], weight, bias, EPS, rms=rms, **options)
    expected = oracle(*wide, rms)
    grad = laid_out(torch.randn_like(y), grad_layout)
    untouched = grad.clone()
    y.backward(grad)
    expected.backward(grad.double())
    assert grad.equal(untouched)
    assert_matches(y, expected, precision)
    for got, want in zip(ours, wide, strict=True):
        if got is not None:
            assert_matches(got.grad, want.grad, precision)
    with torch.no_grad():
        inferred = norm.normalize(x, x.shape[-1:], weight, bias, EPS, rms=rms, **options)
    assert_matches(inferred, expected, precision)
    return y


@both_norms
@pytest.mark.parametrize(
    ("rows", "width"),
    [(199, 7), (67, 128), (1, 760), (21, 1001), (9, 4096), (5, 12288), (3, 16385), (2, 200_003)],
)
def test_any_width(device, rms, rows, width):
    check(inputs(rows, width, device, rms), rms)


@pytest.mark.gpu
@both_norms
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize(
    "width", [24, 128, 500, 777, 1152, 2048, 3584, 5120, 12289, 14336, 16385, 20480, 40960]
)
def test_enough_rows_to_fill_a_gpu(kernel_device, rms, dtype, width):
    for _ in range(3):  # the third call is a replay of the second
        check(inputs(2**22 // width + 3, width, kernel_device, rms, dtype), rms)


@pytest.mark.parametrize(("dtype", "weight_dtype"), [(BF16, BF16), (F16, F32), (F64, F64)])
def test_a_large_rms_norm_on_a_cpu(dtype, weight_dtype):
    check(inputs(300, 256, "cpu", True, dtype, weight_dtype), True, precision=dtype)


def test_a_large_rms_norm_on_a_cpu_takes_batched_and_second_gradients():
    def derivatives(function):
        x, weight, _ = leaves(tensors)
        y = function(x, weight)
        batched = torch.autograd.grad(y, (x, weight), grads, True, is_grads_batched=True)
        (dx,) = torch.autograd.grad(y, x, grads[0], create_graph=True)
        return *batched, *torch.autograd.grad(dx.square().sum(), (x, weight))

    tensors, grads = inputs(300, 256, "cpu", True, F64), torch.randn(2, 300, 256, dtype=F64)
    torch.testing.assert_close(
        derivatives(lambda x, weight: norm.normalize(x, (256,), weight, None, EPS, rms=True)),
        derivatives(lambda x, weight: oracle(x, weight, None, True)),
    )


def test_one_column_gives_the_bias(device):
    x, weight, bias = leaves(inputs(5, 1, device, rms=False))
    y = norm.normalize(x, (1,), weight, bias, EPS)
    y.sum().backward()
    assert_matches(y, bias.expand(5, 1))
    torch.testing.assert_close(x.grad, torch.zeros_like(x), rtol=0, atol=1e-4)
    assert bias.grad.item() == 5


@both_norms
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(("dtype", "weight_dtype"), list(itertools.product(FLOATS, FLOATS)))
def test_every_mix_of_dtypes(device, rms, mixed, dtype, weight_dtype):
    follows_weight = mixed or (rms and weight_dtype in (F16, BF16))
    coarsest = min(dtype, weight_dtype, key=[BF16, F16, F32, F64].index)
    y = check(inputs(6, 40, device, rms, dtype, weight_dtype), rms, coarsest, mixed=mixed)
    assert y.dtype == (weight_dtype if follows_weight else dtype)


@both_norms
@lean_or_not
@pytest.mark.parametrize(("has_weight", "has_bias"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_parameters_are_optional(device, rms, lean, has_weight, has_bias):
    x, weight, bias = inputs(3, 33, device, rms)
    check((x, weight if has_weight else None, bias if has_bias else None), rms, lean=lean)


@pytest.mark.parametrize("width", [5000, 17000])
def test_wide_lean_rows(device, width):
    x, weight, bias = inputs(3, width, device, rms=False)
    check((x, weight, bias), rms=False, lean=True)
    check((x, None, None), rms=True, lean=True)


@pytest.mark.parametrize("layout", ["permuted", "offset", "gaps"])
def test_any_strides(device, layout):
    tensors = [laid_out(t, layout) for t in inputs(9, 64, device, rms=False)]
    check(tensors, rms=False, grad_layout=layout)


@both_norms
@lean_or_not
def test_no_rows_give_zero_parameter_gradients(device, rms, lean):
    x, weight, bias = leaves(inputs(0, 16, device, rms))
    y = norm.normalize(x, (16,), weight, bias, EPS, rms=rms, lean=lean)
    y.sum().backward()
    assert y.shape == x.grad.shape == (0, 16)
    assert weight.grad.tolist() == [0] * 16


@pytest.mark.parametrize("width", [512, 40000])
def test_a_large_mean_does_not_swamp_a_small_spread(device, width):
    x = 1000 + torch.randn(2, width, device=device) / 10
    y = norm.normalize(x, (width,), None, None, EPS)
    # Rounding the mean to float32 alone moves the result by 3e-4.
    torch.testing.assert_close(y.double(), oracle(x.double(), None, None, False), rtol=0, atol=3e-3)


def test_float16_squares_do_not_overflow(device):
    x = torch.full((2, 8), 3e4, dtype=F16, device=device)
    assert_matches(norm.normalize(x, (8,), None, None, EPS, rms=True), torch.ones(2, 8))


@both_norms
def test_zero_weights_get_true_gradients(device, rms):
    x, weight, bias = inputs(4, 24, device, rms)
    check((x, weight * 0, bias), rms)


@both_norms
def test_zero_weights_stay_finite_when_lean(device, rms):
    x, weight, bias = leaves(inputs(4, 24, device, rms, F16))
    weight.data[::2] = 0
    norm.normalize(x, (24,), weight, bias, 0.0, rms=rms, lean=True).sum().backward()
    assert x.grad.isfinite().all()
    assert weight.grad.isfinite().all()


def test_lean_lets_go_of_its_input(device):
    x, weight, bias = leaves(inputs(4, 24, device, rms=False))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), id):
        y = norm.normalize(x, (24,), weight, bias, EPS, lean=True)
    assert y.data_ptr() in saved
    assert x.data_ptr() not in saved


def test_frozen_parameters(device):
    x, weight, bias = inputs(4, 24, device, rms=False)
    wide, x = x.double().requires_grad_(), x.requires_grad_()
    norm.normalize(x, (24,), weight, bias, EPS).square().sum().backward()
    oracle(wide, weight, bias, False).square().sum().backward()
    assert_matches(x.grad, wide.grad)


@both_norms
@lean_or_not
def test_second_derivatives_in_float64(rms, lean):
    def run(x, weight, bias):
        return norm.Norm.apply(x, weight, bias, (5,), EPS, rms, F64, lean)

    tensors = leaves(inputs(3, 5, "cpu", rms, F64))
    assert torch.autograd.gradcheck(run, tensors)
    assert torch.autograd.gradgradcheck(run, tensors)


@both_norms
@lean_or_not
def test_a_gradient_penalty_with_a_weight_that_depends_on_the_input(device, rms, lean):
    def penalty_gradient(x, run):
        (slope,) = torch.autograd.grad(run(x, 2 + x[0].sin()).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    x = torch.randn(4, 12, device=device, requires_grad=True)
    got = penalty_gradient(x, lambda x, w: norm.normalize(x, (12,), w, None, EPS, rms, lean=lean))
    assert_matches(got, penalty_gradient(x.double(), lambda x, w: oracle(x, w, None, rms)))


@both_norms
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_autocast_sets_the_output_dtype(device, rms, dtype):
    with torch.autocast(device.type, dtype):
        assert check(inputs(4, 24, device, rms), rms, dtype).dtype == dtype
        assert check(inputs(4, 24, device, rms, F64), rms).dtype == F64


@lean_or_not
def test_bad_arguments(device, lean):
    x, weight, bias = leaves(inputs(4, 24, device, rms=False))
    for arguments in [
        (x, (12,), weight[:12], bias[:12]),
        (x, (24,), weight[:12], bias),
        (x, (24,), weight, bias[:12]),
        (x, (1, 4, 24), None, None),
        (x, (), None, None),
    ]:
        with pytest.raises(RuntimeError, match="normalized_shape"):
            norm.normalize(*arguments, EPS, lean=lean)
    with pytest.raises(RuntimeError, match="floating-point"):
        norm.normalize(x.long(), (24,), weight, bias, EPS, lean=lean)


@pytest.mark.gpu
def test_parameters_left_on_the_cpu_are_refused(kernel_device):
    x, weight, bias = inputs(4, 24, kernel_device, rms=False)
    with pytest.raises(RuntimeError, match="same device"):
        norm.normalize(x, (24,), weight.cpu(), bias, EPS)


@pytest.mark.gpu
def test_results_repeat_exactly_and_replay_in_a_graph(kernel_device):
    tensors = leaves(inputs(5000, 1024, kernel_device, False, BF16))

    def run():
        y = norm.normalize(tensors[0], (1024,), *tensors[1:], EPS)
        return [y.detach(), *torch.autograd.grad(y, tensors, y.detach())]

    eager = run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run()
    graph.replay()
    assert all(map(torch.equal, eager, captured))


@pytest.mark.gpu
def test_more_than_two_billion_elements(kernel_device):
    last = inputs(3, 1024, kernel_device, False, BF16)
    x = torch.zeros(2**21 + 3, 1024, dtype=BF16, device=kernel_device)
    x[-3:] = last[0]
    ours, wide = leaves((x, *last[1:])), leaves(last, F64)
    y, expected = norm.normalize(ours[0], (1024,), *ours[1:], EPS), oracle(*wide, False)
    y.backward(grad := x.flip(1))
    expected.backward(grad[-3:].double())
    assert_matches(y[-3:], expected)
    assert_matches(ours[0].grad[-3:], wide[0].grad)
    assert_matches(ours[1].grad, wide[1].grad)
