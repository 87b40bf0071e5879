import inspect

import pytest
import torch
import torch.nn.functional as F

import fast_layer_norm
from apex.contrib.layer_norm import FastLayerNorm
from apex.contrib.layer_norm.layer_norm import FastLayerNormFN, _fast_layer_norm
from support.numerics import BF16, F16, F32, assert_matches

EPS = 1e-3
DTYPES = [(F32, F32), (F16, F16), (BF16, BF16), (F32, F16)]  # of the input, and of the weight
APEX_WIDTHS = [
    *(768, 1024, 1536, 2048, 2304, 3072, 3840, 4096, 5120, 6144, 8192, 10240, 12288, 12800),
    *(14336, 15360, 16384, 18432, 20480, 24576, 25600, 30720, 32768, 40960, 49152, 65536),
]


def make(device, shape, dtype=F32, weight_dtype=F32, **options):
    layer = FastLayerNorm(shape[-1], EPS, **options).to(device, weight_dtype)
    layer.weight.data.uniform_(0.5, 1.5)
    layer.bias.data.normal_()
    return layer, torch.randn(shape, device=device).to(dtype).requires_grad_()


def oracle(layer, x, grad):
    wide = [t.detach().double().requires_grad_() for t in (x, layer.weight, layer.bias)]
    y = F.layer_norm(wide[0], x.shape[-1:], *wide[1:], EPS)
    return y, *torch.autograd.grad(y, wide, grad.double())


def assert_right(layer, x, y):
    assert y.dtype == layer.weight.dtype
    grad = torch.randn_like(y)
    results = y, *torch.autograd.grad(y, (x, layer.weight, layer.bias), grad)
    for got, expected in zip(results, oracle(layer, x, grad), strict=True):
        assert_matches(got, expected)


@pytest.mark.parametrize("dtypes", DTYPES)
def test_the_output_has_the_weights_dtype(device, dtypes):
    layer, x = make(device, (2, 3, 50), *dtypes)
    assert_right(layer, x, FastLayerNormFN.apply(x, layer.weight, layer.bias, EPS))
    assert layer(x).dtype == layer.weight.dtype


@pytest.mark.parametrize("lean", [False, True])
def test_module_function_and_autograd_function(device, lean):
    layer, x = make(device, (5, 24), memory_efficient=lean)
    arguments = x, layer.weight, layer.bias, EPS, lean
    for y in layer(x), _fast_layer_norm(*arguments), FastLayerNormFN.apply(*arguments):
        assert_right(layer, x, y)


@pytest.mark.parametrize("width", APEX_WIDTHS)
def test_every_width_that_megatron_may_choose_it_for(real_device, width):
    layer, x = make(real_device, (3, width))
    assert_right(layer, x, layer(x))


def test_what_clients_look_for():
    layer = FastLayerNorm(4)
    assert (layer.epsilon, layer.memory_efficient) == (1e-5, False)
    assert {name: value.tolist() for name, value in layer.state_dict().items()} == {
        "weight": [1] * 4,
        "bias": [0] * 4,
    }
    assert "memory_efficient" in inspect.getfullargspec(FastLayerNormFN.forward).args


def test_autocast(device):
    layer, x = make(device, (3, 8))
    with torch.autocast(device.type, BF16):
        assert layer(x).dtype == BF16


def test_a_zero_weight_keeps_memory_efficient_gradients_finite(device):
    layer, x = make(device, (3, 8), memory_efficient=True)
    layer.weight.data[2] = 0
    y = layer(x)
    gradients = torch.autograd.grad(y.square().sum(), (x, layer.weight, layer.bias))
    invvar = fast_layer_norm.ln_fwd(x, layer.weight, layer.bias, EPS)[2]
    direct = fast_layer_norm.ln_bwd(y, y, None, invvar, layer.weight, layer.bias, True)
    assert all(gradient.isfinite().all() for gradient in (*gradients, *direct))


def test_compiles_as_one_graph(real_device):
    layer, x = make(real_device, (3, 8))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def both(x):
        return (layer(x) + FastLayerNormFN.apply(x, layer.weight, layer.bias, EPS, False)) / 2

    assert_right(layer, x, both(x))


def test_torch_fx_traces_it(real_device):
    layer, x = make(real_device, (3, 8))
    assert_right(layer, x, torch.fx.symbolic_trace(layer)(x))


@pytest.mark.parametrize(
    ("dtypes", "lean"), [*((pair, False) for pair in DTYPES), (DTYPES[0], True)]
)
def test_compiled_module(device, dtypes, lean):
    layer, x = make(device, (5, 24), *dtypes)
    outputs = y, mean, invvar = fast_layer_norm.ln_fwd(x, layer.weight, layer.bias, EPS)
    grad = torch.randn_like(y)
    saved = (
        (y, None, invvar, layer.weight, layer.bias)
        if lean
        else (x, mean, invvar, layer.weight, None)
    )
    gradients = fast_layer_norm.ln_bwd(grad, *saved, lean)
    assert type(outputs) is type(gradients) is list
    assert [g.dtype for g in gradients] == [x.dtype, y.dtype, y.dtype, F32, F32]
    assert_matches(mean, x.double().mean(1))
    assert_matches(invvar, (x.double().var(1, correction=0) + EPS).rsqrt())
    expected = oracle(layer, x, grad)
    results = y, *gradients[:3], *(parts.sum(0) for parts in gradients[3:])
    for got, wanted in zip(results, (*expected, *expected[2:]), strict=True):
        assert_matches(got, wanted)


def test_compiled_module_needs_the_bias_to_recover_the_input():
    ones = torch.ones(2, 2)
    with pytest.raises(RuntimeError, match="pass the beta"):
        fast_layer_norm.ln_bwd(ones, ones, None, ones[0], ones[0], None, True)
