import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_dense_cuda
from apex import fused_dense
from apex.fused_dense import FusedDense, FusedDenseGeluDense
from support.numerics import BF16, F32, F64, assert_matches


def gelu_dense(x, w1, b1, w2, b2):
    return F.linear(F.gelu(F.linear(x, w1, b1), approximate="tanh"), w2, b2)


# The module, its autograd Function, its older function, and what they compute.
FORMS = {
    "dense": (
        lambda: FusedDense(7, 5),
        fused_dense.FusedDenseFunc,
        fused_dense.fused_dense_function,
        F.linear,
    ),
    "no bias": (
        lambda: FusedDense(7, 5, bias=False),
        fused_dense.DenseNoBiasFunc,
        fused_dense.dense_no_bias_function,
        F.linear,
    ),
    "gelu": (
        lambda: FusedDenseGeluDense(7, 13, 5),
        fused_dense.FusedDenseGeluDenseFunc,
        fused_dense.fused_dense_gelu_dense_function,
        gelu_dense,
    ),
}


def assert_right(y, tensors, formula):
    expected = formula(*(tensor.double() for tensor in tensors))
    assert_matches(y, expected)
    gradients = (torch.autograd.grad(output.sum(), tensors) for output in (y, expected))
    for got, wanted in zip(*gradients, strict=True):
        assert_matches(got, wanted)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("form", FORMS)
def test_strided_batches_and_a_broadcast_gradient(device, form, dtype):
    make, function, older, formula = FORMS[form]
    net = make().to(device, dtype)
    x = torch.randn(7, 3, 2, device=device, dtype=dtype, requires_grad=True).permute(2, 1, 0)
    tensors = [x, *net.parameters()]
    for y in net(x), function.apply(*tensors), older(*tensors):
        assert_right(y, tensors, formula)


@pytest.mark.parametrize("form", FORMS)
def test_autocast(device, form):
    make, _, older, _ = FORMS[form]
    net, x = make().to(device), torch.randn(4, 7, device=device)
    with torch.autocast(device.type, BF16):
        assert net(x).dtype == older(x, *net.parameters()).dtype == BF16


@pytest.mark.parametrize("bias", [True, False])
def test_parameters_start_as_those_of_linear(bias):
    ours = nn.ModuleList([FusedDense(7, 5, bias), FusedDenseGeluDense(7, 13, 5, bias)])
    torch.manual_seed(0)
    theirs = nn.ModuleList(nn.Linear(*sizes, bias) for sizes in [(7, 5), (7, 13), (13, 5)])
    for got, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert torch.equal(got, expected)
    names = ["0.weight", "0.bias", "1.weight1", "1.bias1", "1.weight2", "1.bias2"]
    assert list(ours.state_dict()) == (names if bias else names[::2])


@pytest.mark.parametrize("form", FORMS)
def test_compiles_as_one_graph(real_device, form):
    make, function, _, formula = FORMS[form]
    net, x = make().to(real_device), torch.randn(4, 7, device=real_device, requires_grad=True)
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def both(x):
        return (net(x) + function.apply(x, *net.parameters())) / 2

    assert_right(both(x), [x, *net.parameters()], formula)


@pytest.mark.parametrize("batch", [[6], [2, 3], [0]])
def test_compiled_linear(device, batch):
    x = torch.randn(*batch, 7, device=device, requires_grad=True)
    _, weight, bias = tensors = [x, *FusedDense(7, 5).to(device).parameters()]
    expected = F.linear(*(tensor.double() for tensor in tensors))
    y = fused_dense_cuda.linear_bias_forward(x, weight, bias)
    assert not y.requires_grad
    assert_matches(y, expected)
    gradients = fused_dense_cuda.linear_bias_backward(x, weight, y)
    assert type(gradients) is list
    for got, wanted in zip(gradients, torch.autograd.grad(expected, tensors, y), strict=True):
        assert_matches(got, wanted)
    with pytest.raises(RuntimeError, match="d_output must be"):
        fused_dense_cuda.linear_bias_backward(x, weight, y[..., 1:])


@pytest.mark.parametrize("batch", [[6], [2, 3], [0]])
def test_compiled_linear_gelu_linear(device, batch):
    x = torch.randn(*batch, 7, device=device, requires_grad=True)
    _, w1, b1, w2, _ = tensors = [x, *FusedDenseGeluDense(7, 13, 5).to(device).parameters()]
    expected = gelu_dense(*(tensor.double() for tensor in tensors))
    outputs = after, y, before = fused_dense_cuda.linear_gelu_linear_forward(*tensors)
    gradients = fused_dense_cuda.linear_gelu_linear_backward(x, before, after, w1, w2, y)
    assert type(outputs) is type(gradients) is list
    assert_matches(y, expected)
    assert_matches(before, F.linear(x.double(), w1.double(), b1.double()))
    assert_matches(after, F.gelu(before.double(), approximate="tanh"))
    for got, wanted in zip(gradients, torch.autograd.grad(expected, tensors, y), strict=True):
        assert_matches(got, wanted)
    with pytest.raises(RuntimeError, match="gelu_in must be"):
        fused_dense_cuda.linear_gelu_linear_backward(x, before[..., 1:], after, w1, w2, y)
