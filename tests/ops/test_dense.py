from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from apexjit.ops import dense, dense_layer
from support.numerics import BF16, F16, F32, F64, FLOATS, TOLERANCE, assert_matches

ORACLES = {
    "none": lambda z: z,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "gelu": lambda z: F.gelu(z, approximate="tanh"),
}


def make(device, batch, sizes, dtype=F32, bias=True):
    tensors = [torch.randn(*batch, sizes[0])]
    for inputs, outputs in pairwise(sizes):
        weight = torch.randn(outputs, inputs) / max(inputs, 1) ** 0.5
        tensors += [weight, torch.randn(outputs) if bias else None]
    return [None if t is None else t.to(device, dtype).requires_grad_() for t in tensors]


def oracle(tensors, activations, grad):
    """In float64, but each layer hands on a rounded output, so that ReLU cuts at the same place."""
    wide = [t if t is None else t.detach().double().requires_grad_() for t in tensors]
    y = wide[0]
    for weight, bias, activation in zip(wide[1::2], wide[2::2], activations, strict=True):
        y = ORACLES[activation](F.linear(y, weight, bias))
        y = y + (y.to(grad.dtype) - y).detach()
    return y, *torch.autograd.grad(y, [t for t in wide if t is not None], grad.double())


def through_function(tensors, activations):
    return dense.Chain.apply(*tensors, activations)


def assert_right(tensors, activations, run=through_function, grad=None):
    y = run(tensors, activations)
    grad = torch.randn_like(y) if grad is None else grad
    before = grad.clone()
    results = y, *torch.autograd.grad(y, [t for t in tensors if t is not None], grad)
    assert torch.equal(grad, before)
    for got, expected in zip(results, oracle(tensors, activations, grad), strict=True):
        assert (got.dtype, got.shape) == (tensors[0].dtype, expected.shape)
        # A rounding in one layer spreads over the next, so judge the whole and not each element.
        assert (got - expected).norm() <= len(activations) * TOLERANCE[got.dtype] * expected.norm()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", ORACLES)
def test_each_activation_and_dtype(device, activation, dtype):
    assert_right(make(device, [37], [19, 45, 33], dtype), [activation] * 2)


@pytest.mark.parametrize("batch", [[], [257], [2049], [2, 1, 4], [0], [2, 0]])
@pytest.mark.parametrize("bias", [True, False])
def test_any_batch(device, batch, bias):
    assert_right(make(device, batch, [5, 7, 1], bias=bias), ["gelu", "sigmoid"])


@pytest.mark.parametrize("sizes", [[0, 4, 3], [4, 0, 3], [4, 3, 0]])
def test_layers_without_features(device, sizes):
    assert_right(make(device, [6], sizes), ["relu", "none"], dense.chain)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "dtype"), [(2048, F32), (70001, F16)])
def test_large_layers_are_right_and_repeatable(kernel_device, rows, dtype):
    tensors, activations = make(kernel_device, [rows], [72, 1001, 264], dtype), ["gelu", "sigmoid"]
    for _ in range(3):  # the third pass is replayed
        tensors[0].detach().normal_()
        assert_right(tensors, activations)
    runs = [torch.autograd.grad(dense.chain(tensors, activations).sum(), tensors) for _ in range(2)]
    assert all(map(torch.equal, *runs))


@pytest.mark.gpu
def test_two_billion_activations(kernel_device):
    x = torch.ones(2**19 + 3, 8, device=kernel_device, dtype=BF16)
    x[:-2] = -1
    weight, bias = (x.new_ones(4096, 8).requires_grad_(), x.new_zeros(4096).requires_grad_())
    y = dense.chain([x, weight, bias], ["relu"])
    y.backward(y.detach())
    assert weight.grad.eq(16).all() and bias.grad.eq(16).all()


def test_a_weight_gradient_summed_in_blocks_of_rows(device, monkeypatch):
    monkeypatch.setattr(dense_layer, "_MOST_ELEMENTS_TO_SUM", 100)
    assert_right(make(device, [37], [19, 45, 3]), ["relu", "none"])


def test_gelu_gradient_over_its_whole_range(device):
    z = torch.cat([torch.linspace(-12, 12, 481), torch.tensor([-6e4, 6e4])])[:, None]
    tensors = [z.to(device).requires_grad_(), torch.ones(1, 1, device=device), None]
    grad = torch.ones_like(tensors[0])
    through_function(tensors, ["gelu"]).backward(grad)
    assert_matches(tensors[0].grad, oracle(tensors, ["gelu"], grad)[1])


@pytest.mark.parametrize("run", [through_function, dense.chain])
def test_strided_tensors_and_gradient(device, run):
    x, w1, b1, w2, b2 = make(device, [6, 9], [16, 20, 12])
    strided = [x.transpose(0, 1)[..., ::2], w1[::2, ::2], b1[::2], w2.t()[::2].t(), b2]
    grad = torch.randn(12, device=device).expand(9, 6, 12)
    assert_right(strided, ["relu", "none"], run, grad)


@pytest.mark.parametrize("trained", range(5))
def test_frozen_tensors(device, trained):
    tensors, activations = make(device, [4], [3, 5, 2]), ["gelu", "sigmoid"]
    for place, tensor in enumerate(tensors):
        tensor.requires_grad_(place == trained)
    grad = torch.randn(4, 2, device=device)
    dense.chain(tensors, activations).backward(grad)
    assert_matches(tensors[trained].grad, oracle(tensors, activations, grad)[1 + trained])


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("activation", ORACLES)
def test_inference(device, activation, dtype):
    tensors = make(device, [3, 8], [16, 32], dtype)
    with torch.inference_mode():
        y = dense.chain(tensors, [activation])
    assert_matches(y, oracle(tensors, [activation], y.clone())[0])


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("biased", [False, True])
def test_relu_passes_on_nan_so_that_loss_scaling_sees_it(device, dtype, biased):
    x, weight, bias = make(device, [32], [16, 32], dtype)
    y = dense.chain([x * torch.nan, weight, bias if biased else None], ["relu"])
    assert y.isnan().all()


def test_second_derivatives(real_device):
    def run(*tensors):
        return through_function(tensors, ["gelu", "sigmoid"])

    assert torch.autograd.gradgradcheck(run, make(real_device, [2, 2], [3, 2, 2], F64))


def test_gradient_penalty(device):
    def penalized(run, tensors):
        y = run(tensors, ["sigmoid", "gelu"])
        (dx,) = torch.autograd.grad(y.sum(), tensors[0], create_graph=True)
        return torch.autograd.grad(dx.square().sum() + y.square().sum(), tensors)

    tensors = make(device, [5], [4, 6, 3])
    expected = penalized(dense.twin, [t.double() for t in tensors])
    for got, wanted in zip(penalized(dense.chain, tensors), expected, strict=True):
        assert_matches(got, wanted)


@pytest.mark.parametrize("batch", [[4], [2, 2]])
def test_changing_the_output_in_place(device, batch):
    tensors = make(device, batch, [3, 5])
    through_function(tensors, ["none"]).mul_(2).sum().backward()
    assert tensors[2].grad.eq(8).all()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        through_function(tensors, ["sigmoid"]).mul_(2).sum().backward()


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_autocast(device, dtype):
    tensors, activations = make(device, [8], [8, 16, 8]), ["gelu", "relu"]
    with torch.autocast(device.type, dtype):
        y = dense.chain(tensors, activations)
        assert_right(tensors, activations)  # the Function ignores it, in backward too
    cast = [t.detach().to(dtype).requires_grad_() for t in tensors]
    expected = dense.chain(cast, activations)
    assert y.dtype == dtype and torch.equal(y, expected)
    (y.sum() + expected.sum()).backward()
    assert all(torch.equal(t.grad, c.grad.float()) for t, c in zip(tensors, cast, strict=True))


def test_torch_func(device):
    x, *parameters = make(device, [4], [3, 5, 2])

    def run(x):
        return dense.chain([x, *parameters], ["gelu", "sigmoid"]).sum()

    assert_matches(torch.vmap(torch.func.grad(run))(x), torch.autograd.grad(run(x), x)[0])


@pytest.mark.parametrize("run", [through_function, dense.chain])
@pytest.mark.parametrize(
    ("place", "spoil", "message"),
    [
        (0, lambda x: x[:, :2], r"given 2 features.*\[5, 3\]"),
        (0, lambda x: x.sum(), r"shaped \[..., features\]"),
        (0, lambda x: x.long(), "floating-point"),
        (3, lambda weight: weight.t(), "Layer 1 is given 5 features"),
        (3, lambda weight: weight[None], r"has \[1, 2, 5\]"),
        (3, lambda weight: weight.half(), "layer 1 has a torch.float16 parameter"),
        (4, lambda bias: bias[:1], r"bias has the shape \[1\]"),
        (4, lambda bias: bias.double(), "torch.float64 parameter"),
    ],
)
def test_tensors_that_do_not_fit_raise(device, run, place, spoil, message):
    tensors = make(device, [4], [3, 5, 2])
    tensors[place] = spoil(tensors[place])
    with pytest.raises(RuntimeError, match=message):
        run(tensors, ["relu", "relu"])


@pytest.mark.gpu
def test_cuda_graph(kernel_device):
    tensors, activations = make(kernel_device, [64], [16, 32, 8]), ["relu", "sigmoid"]

    def run():
        return torch.autograd.grad(dense.chain(tensors, activations).sum(), tensors)

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run()
    tensors[0].detach().normal_()
    graph.replay()
    for got, expected in zip(captured, run(), strict=True):
        assert_matches(got, expected)
