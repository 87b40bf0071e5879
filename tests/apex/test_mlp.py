import copy
import pickle

import pytest
import torch
from torch import nn

import mlp_cuda
from apex.mlp import MLP, MlpFunction, mlp_function
from support.numerics import BF16, F64, assert_matches

SIZES = [6, 9, 5, 2]
ACTIVATIONS = {"none": nn.Identity(), "relu": torch.relu, "sigmoid": torch.sigmoid}


def oracle(net, x):
    """Every layer's output."""
    activation, outputs = list(ACTIVATIONS.values())[net.activation], [x.double()]
    for layer, weight in enumerate(net.weights):
        bias = net.biases[layer].double() if net.bias else 0
        outputs.append(activation(outputs[-1] @ weight.double().t() + bias))
    return outputs[1:]


def assert_right(net, x, run):
    leaves = [x.requires_grad_(), *net.parameters()]
    y, expected = run(x), oracle(net, x)[-1]
    assert_matches(y, expected)
    grad = torch.randn_like(y)
    gradients = torch.autograd.grad(y, leaves, grad), torch.autograd.grad(expected, leaves, grad)
    for got, wanted in zip(*gradients, strict=True):
        assert_matches(got, wanted)


def through_function(net, function=MlpFunction):
    return lambda x: function.apply(net.bias, net.activation, x, *net.weights, *net.biases)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_module_and_function(device, activation, bias):
    net = MLP(SIZES, bias, activation).to(device)
    for run in net, through_function(net):
        assert_right(net, torch.randn(7, 6, device=device), run)


def test_sliced_transposed_and_batched_input(device):
    net, x = MLP(SIZES, device=device, dtype=F64), torch.randn(6, 12, device=device, dtype=F64)
    for view in x[:, ::2], x.t(), x.view(3, 4, 6):
        assert_right(net, view.detach(), net)


def test_attributes_and_initial_values():
    net = MLP((3, 4, 2), activation="sigmoid")
    assert (net.num_layers, net.mlp_sizes, net.bias, net.activation) == (2, [3, 4, 2], 1, 2)
    assert list(net.state_dict()) == ["weight_0", "bias_0", "weight_1", "bias_1"]
    assert repr(net) == "MLP([3, 4, 2], bias=True, activation='sigmoid')"
    torch.manual_seed(0)
    for parameter, variance in zip(
        net.weights + net.biases, [2 / 7, 2 / 6, 1 / 4, 1 / 2], strict=True
    ):
        assert_matches(parameter, torch.randn(parameter.shape) * variance**0.5)
    assert MLP([3, 4], bias=False).biases == []


def test_bad_arguments():
    with pytest.raises(TypeError, match="'tanh'"):
        MLP(SIZES, activation="tanh")
    with pytest.raises(ValueError, match=r"\[4\]"):
        MLP([4])
    x = torch.ones(2, 2)
    with pytest.raises(RuntimeError, match="activation is 3"):
        mlp_function(0, 3, x, x)
    with pytest.raises(RuntimeError, match="as many biases"):
        mlp_function(1, 1, x, x)
    with pytest.raises(RuntimeError, match="given 2 features"):
        MLP(SIZES)(x)


def test_bfloat16_autocast_and_a_second_backward(device):
    net = MLP(SIZES, activation="sigmoid").to(device)
    with torch.autocast(device.type, BF16):
        y = net(torch.randn(4, 6, device=device))
    assert y.dtype == BF16
    y.sum().backward(retain_graph=True)
    once = net.weight_0.grad.clone()
    y.sum().backward()
    assert once.any() and torch.equal(net.weight_0.grad, 2 * once)


def test_replaced_parameters_are_used():
    source, x = MLP(SIZES, activation="none"), torch.randn(3, 6)
    loaded = MLP(SIZES, activation="none", device="meta")
    loaded.load_state_dict(source.state_dict(), assign=True)
    replica = loaded._replicate_for_data_parallel()
    for name, parameter in source.named_parameters():
        setattr(replica, name, parameter.clone())
    for net in loaded, replica, copy.deepcopy(source), pickle.loads(pickle.dumps(source)):
        assert torch.equal(net(x), source(x))


class Borrowed(torch.autograd.Function):
    """As DLRM wraps it."""

    @staticmethod
    def forward(ctx, *args):
        return MlpFunction.forward(ctx, *args)

    @staticmethod
    def backward(ctx, *args):
        return MlpFunction.backward(ctx, *args)


def test_another_function_can_borrow_both_passes(device):
    net = MLP(SIZES).to(device)
    assert_right(net, torch.randn(7, 6, device=device), through_function(net, Borrowed))


def test_second_derivatives_through_a_hidden_cast_raise():
    class Casting(Borrowed):
        @staticmethod
        def forward(ctx, bias, activation, *tensors):
            return MlpFunction.forward(ctx, bias, activation, *(t.double() for t in tensors))

    x = torch.randn(3, 6, dtype=F64, requires_grad=True)
    with pytest.raises(RuntimeError, match="cast inside a Function"):
        torch.autograd.grad(through_function(MLP(SIZES), Casting)(x).sum(), x, create_graph=True)


@pytest.mark.parametrize(("bias", "batch"), [(True, [4]), (False, [2, 4])])
def test_compiles_as_one_graph(real_device, bias, batch):
    net = MLP(SIZES, bias).to(real_device)
    for run in net, through_function(net):
        torch.compiler.reset()
        compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
        assert_right(net, torch.randn(*batch, 6, device=real_device), compiled)


@pytest.mark.compiler
def test_inductor_with_any_batch_size():
    net = MLP(SIZES[:2])
    compiled = torch.compile(through_function(net), fullgraph=True, dynamic=True)
    for rows in 3, 8:
        assert_right(net, torch.randn(rows, 6), compiled)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_compiled_module(device, activation, bias):
    net = MLP(SIZES, bias, activation).to(device)
    x = torch.randn(7, 6, device=device, requires_grad=True)
    inputs, (*hidden, expected) = [x, *net.weights, *net.biases], oracle(net, x)
    outputs = y, reserved = mlp_cuda.forward(net.bias, net.activation, inputs)
    assert type(outputs) is list and not y.requires_grad
    assert_matches(y, expected)
    assert_matches(reserved, torch.cat([*map(torch.flatten, hidden), x.new_zeros(y.numel())]))

    grad = torch.randn_like(y)
    gradients = mlp_cuda.backward(net.bias, net.activation, grad, outputs, inputs)
    assert type(gradients) is list
    for got, wanted in zip(gradients, torch.autograd.grad(expected, inputs, grad), strict=True):
        assert_matches(got, wanted)


def test_compiled_module_checks_what_it_is_handed_back(device):
    inputs = [torch.ones(shape, device=device) for shape in [(4, 3), (5, 3), (2, 5)]]
    y, reserved = mlp_cuda.forward(0, 1, inputs)
    assert not mlp_cuda.backward(0, 1, y, [y, reserved], inputs)[0].any()
    for grad, outputs, message in [
        (y[1:], [y, reserved], "grad_o must be"),
        (y, [y.half(), reserved], "y must be"),
        (y, [y, reserved[1:]], "reserved"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            mlp_cuda.backward(0, 1, grad, outputs, inputs)
