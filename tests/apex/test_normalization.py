import copy
import inspect
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_layer_norm_cuda as extension
from apex import normalization
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm
from apex.normalization import fused_layer_norm as api
from support.numerics import F16, F32, F64, assert_matches

SHAPE, EPS = (2, 12), 1e-6
every_module = pytest.mark.parametrize("name", normalization.__all__)


def reference(x, weight=None, bias=None, *, rms, eps=EPS):
    if rms:
        return F.rms_norm(x, SHAPE, weight, eps)
    return F.layer_norm(x, SHAPE, weight, bias, eps)


def arguments(name, device):
    """The input, and as many parameters as a function of this name takes."""
    count = 0 if "affine" not in name.lower() else 1 if "rms" in name.lower() else 2
    parameters = [torch.rand(SHAPE, device=device) + 0.5 for _ in range(count)]
    return [t.requires_grad_() for t in (torch.randn(3, *SHAPE, device=device), *parameters)]


def expected_results(name, tensors, grad, eps=EPS):
    wide = [t.detach().double().requires_grad_() for t in tensors]
    y = reference(*wide, rms="rms" in name.lower(), eps=eps)
    return y, *torch.autograd.grad(y, wide, grad.double())


def assert_right(name, y, tensors, eps=EPS):
    grad = torch.randn_like(y)
    got = y, *torch.autograd.grad(y, tensors, grad)
    for pair in zip(got, expected_results(name, tensors, grad, eps), strict=True):
        assert_matches(*pair)


def module(name, device, **options):
    layer = getattr(normalization, name)(SHAPE, **options).to(device)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return layer, torch.randn(3, *SHAPE, device=device, requires_grad=True)


@every_module
@pytest.mark.parametrize("lean", [False, True])
def test_modules(device, name, lean):
    layer, x = module(name, device, memory_efficient=lean)
    assert_right(name, layer(x), [x, *layer.parameters()], eps=1e-5)


def test_module_attributes():
    layer, bare = FusedLayerNorm(4, device="cpu", dtype=F16), FusedLayerNorm([4], 1e-3, False)
    assert layer.normalized_shape == bare.normalized_shape == torch.Size([4])
    assert (layer.weight.tolist(), layer.bias.tolist()) == ([1] * 4, [0] * 4)
    assert (layer.weight.dtype, bare.weight, bare.bias) == (F16, None, None)
    assert list(FusedRMSNorm(4).state_dict()) == ["weight"]
    assert not hasattr(FusedRMSNorm(4), "bias")
    assert repr(bare) == "FusedLayerNorm(torch.Size([4]), eps=0.001, elementwise_affine=False)"


def test_mixed_modules_are_always_affine():
    assert isinstance(MixedFusedLayerNorm(4, sequence_parallel_enabled=False), FusedLayerNorm)
    with pytest.warns(UserWarning, match="always affine"):
        MixedFusedLayerNorm(4, elementwise_affine=True)
    with pytest.raises(RuntimeError, match="cannot be False"):
        MixedFusedLayerNorm(4, elementwise_affine=False)


def test_half_precision_t5_gets_its_own_norms_dtype(device):
    layer, x = module("FusedRMSNorm", device)
    layer.half()
    expected = reference(x.double(), layer.weight.double(), rms=True, eps=1e-5)
    for y in layer(x), api.manual_rms_norm(x, SHAPE, layer.weight, 1e-5):
        assert y.dtype == F16
        assert_matches(y, expected)
    assert api.manual_rms_norm(x.half(), SHAPE, None, 1e-5).dtype == F16


@pytest.mark.parametrize(
    "name", [n for n in api.__all__ if "fused_" in n and not n.endswith(("fwd", "bwd"))]
)
def test_functions(device, name):
    tensors = arguments(name, device)
    assert_right(name, getattr(api, name)(*tensors, SHAPE), tensors)


@pytest.mark.parametrize("name", [n for n in api.__all__ if n.endswith("Function")])
@pytest.mark.parametrize("last", [(), (False,), (True,)])
def test_autograd_functions_with_and_without_their_last_argument(device, name, last):
    function, tensors = getattr(api, name), arguments(name, device)
    assert "memory_efficient" in inspect.getfullargspec(function.forward).args
    assert_right(name, function.apply(*tensors, SHAPE, EPS, *last), tensors)


@pytest.mark.parametrize("name", [n[:-4] for n in api.__all__ if n.endswith("_fwd")])
@pytest.mark.parametrize("lean", [False, True])
def test_torch_ops(device, name, lean):
    tensors = x, *parameters = arguments(name, device)
    y, *statistics = getattr(torch.ops.apex, f"{name}_fwd")(*tensors, SHAPE, EPS, lean)
    grad, kept = torch.randn_like(y), y if lean else x
    backward = getattr(torch.ops.apex, f"{name}_bwd")
    gradients = backward(grad, *statistics, kept, SHAPE, *parameters, EPS, lean)
    got = (y, *gradients) if parameters else (y, gradients)
    for pair in zip(got, expected_results(name, tensors, grad), strict=True):
        assert_matches(*pair)
    assert_right(name, y, tensors)


@pytest.mark.parametrize("name", [n for n in dir(extension) if "forward" in n and n[0] != "_"])
@pytest.mark.parametrize("last", [(), (True,)])
def test_compiled_module(device, name, last):
    tensors = x, *parameters = arguments(name, device)
    y, *statistics = getattr(extension, name)(x, SHAPE, *parameters, EPS)
    rows = x.detach().double().flatten(1)
    mean, variance = rows.mean(1), rows.square().mean(1) if "rms" in name else rows.var(1, False)
    assert [s.dtype for s in statistics] == [F32] * (1 if "rms" in name else 2)
    for pair in zip(statistics[::-1], [(variance + EPS).rsqrt(), mean], strict=False):
        assert_matches(*pair)

    backward = getattr(extension, name.replace("forward", "backward").removesuffix("_mixed_dtypes"))
    grad = torch.randn_like(y)
    gradients = backward(grad, *statistics, y if last else x, SHAPE, *parameters, EPS, *last)
    got = [y, *gradients] if parameters else [y, gradients]
    assert not any(t.requires_grad for t in got)
    for pair in zip(got, expected_results(name, tensors, grad), strict=True):
        assert_matches(*pair)


def test_compiled_module_checks_the_statistics(device):
    x = torch.randn(3, *SHAPE, device=device)
    _, mean, invvar = extension.forward(x, SHAPE, EPS)
    assert extension.forward(x.double(), SHAPE, EPS)[1].dtype == F64
    for saved in (mean[:2], invvar), (None, invvar), (mean, invvar[:2]):
        with pytest.raises(RuntimeError, match="3 rows"):
            extension.backward(x, *saved, x, SHAPE, EPS)
    with pytest.raises(RuntimeError, match="gradient has shape"):
        extension.backward(x[:2], mean, invvar, x, SHAPE, EPS)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.compiler)]
)
def test_compiles_as_one_graph_for_any_number_of_rows(real_device, backend):
    layer, _ = module("FusedLayerNorm", real_device, memory_efficient=True)

    def run(x, weight, bias, norms=(api.FusedRMSNormAffineFunction.apply, api.fused_layer_norm)):
        x = norms[1](norms[0](x, weight, SHAPE, EPS).sin(), SHAPE).cos()
        return layer(api.FusedLayerNormAffineFunction.apply(x, weight, bias, SHAPE, EPS).sin())

    compiled = torch.compile(run, fullgraph=True, backend=backend, dynamic=True)
    for rows in 3, 5:
        x = torch.randn(rows, *SHAPE, device=real_device, requires_grad=True)
        tensors = x, layer.weight, layer.bias
        results = [(y := f(*tensors), *torch.autograd.grad(y, tensors, x)) for f in (run, compiled)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@every_module
def test_copies_and_transforms(real_device, name):
    layer, x = module(name, real_device)
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    for run in [
        copy.deepcopy(layer),
        torch.load(file, weights_only=False),
        torch.func.vmap(layer),
        torch.fx.symbolic_trace(layer),
    ]:
        torch.testing.assert_close(run(x), layer(x))


@pytest.mark.torchscript
@every_module
def test_scripts_and_traces(real_device, name):
    layer, x = module(name, real_device)
    traced = torch.jit.trace(layer, torch.ones_like(x), check_trace=False)
    for run in torch.jit.script(layer), traced:
        torch.testing.assert_close(run(x), layer(x))


def test_torch_fx_sees_the_weight_being_read():
    """The tracer of transformers takes shapes from proxies alone."""
    read = []

    class Tracer(torch.fx.Tracer):
        def getattr(self, name, *args):
            read.append(name)
            return super().getattr(name, *args)

    Tracer().trace(FusedRMSNorm(SHAPE))
    assert read == ["weight"]


def test_forward_mode_derivatives(device):
    layer, x = module("FusedLayerNorm", device)
    layer.requires_grad_(False)
    tangent, ad = torch.randn_like(x), torch.autograd.forward_ad
    with ad.dual_level():
        dual = ad.make_dual(x.detach(), tangent)
        expected = reference(dual, layer.weight, layer.bias, rms=False, eps=1e-5)
        torch.testing.assert_close(ad.unpack_dual(layer(dual)), ad.unpack_dual(expected))


def test_a_gradient_of_zeros_that_has_no_memory(device):
    x = torch.randn(3, *SHAPE, device=device, requires_grad=True)
    FusedLayerNorm(SHAPE, device=device)(x).sgn().sum().backward()
    assert not x.grad.any()


def test_a_module_pickled_before_memory_efficient_existed_runs():
    layer, x = FusedLayerNorm(8), torch.randn(2, 8)
    expected = layer(x)
    del layer.memory_efficient
    assert layer(x).equal(expected)
