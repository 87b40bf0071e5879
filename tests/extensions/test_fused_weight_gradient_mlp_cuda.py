import pytest
import torch

from apexjit.runtime import forced_backend
from fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp16, wgrad_gemm_accum_fp32
from support.numerics import BF16, F16, F32, assert_matches


def assert_accumulates(function, x, dy, total):
    expected = total.double() + dy.double().flatten(0, -2).t() @ x.double().flatten(0, -2)
    version = total._version
    assert function(x, dy, total) is None
    assert_matches(total, expected)
    assert total._version > version and total.grad_fn is None


def make(device, batch, inputs, outputs, dtype, total_dtype=F32):
    x, dy = (torch.randn(*batch, n, device=device).to(dtype) for n in (inputs, outputs))
    return x.requires_grad_(), dy, torch.randn(outputs, inputs, device=device).to(total_dtype)


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
@pytest.mark.parametrize(
    "shape", [([1], 1, 1), ([67], 130, 9), ([5, 3], 16, 257), ([0], 8, 8), ([4], 0, 8)]
)
def test_a_float32_total_gets_the_unrounded_product(device, shape, dtype, request):
    if dtype is BF16 and "interpreter" in request.node.name:
        pytest.skip("Triton's interpreter cannot multiply bfloat16")
    assert_accumulates(wgrad_gemm_accum_fp32, *make(device, *shape, dtype))


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_16_bit_total(real_device, dtype):
    assert_accumulates(wgrad_gemm_accum_fp16, *make(real_device, [9, 7], 24, 10, dtype, dtype))


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("total_dtype", [F32, F16])
def test_strides_are_honoured_under_autocast_too(kernel_device, backend, total_dtype):
    x, dy, _ = make(kernel_device, [4, 6], 20, 12, F16)
    for view in (lambda t: t[::2, 1::3]), (lambda t: t[:10, 3:15].t()), (lambda t: t[1:13, :10]):
        buffer = torch.zeros(24, 30, device=kernel_device, dtype=total_dtype)
        with forced_backend(backend), torch.autocast(kernel_device.type, BF16):
            inputs = x.transpose(0, 1)[..., ::2], dy.transpose(0, 1)
            assert_accumulates(wgrad_gemm_accum_fp32, *inputs, view(buffer))
        view(buffer).zero_()
        assert not buffer.any()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_many_tiles(backend, dtype):
    with forced_backend(backend):
        assert_accumulates(wgrad_gemm_accum_fp32, *make("cuda", [257, 2], 1160, 1408, dtype))


def test_a_total_summed_in_blocks_of_rows(real_device, monkeypatch):
    monkeypatch.setattr("apexjit.ops.dense_layer._MOST_ELEMENTS_TO_SUM", 100)
    assert_accumulates(wgrad_gemm_accum_fp32, *make(real_device, [37], 19, 45, F32))


@pytest.mark.gpu
def test_two_billion_inputs(kernel_device):
    x = torch.zeros(2**17 + 1, 2**14, device=kernel_device, dtype=BF16)
    x[-1] = 3
    total = torch.ones(16, 2**14, device=kernel_device)
    wgrad_gemm_accum_fp32(x, x.new_ones(len(x), 16), total)
    assert total.eq(4).all()


@pytest.mark.parametrize(
    ("place", "spoil", "message"),
    [
        (0, lambda x: x[1:], "as many rows"),
        (1, lambda dy: dy.float(), "share a floating-point dtype"),
        (2, lambda total: total.t(), r"shape \[5, 3\], not \[3, 5\]"),
        (2, lambda total: total.bfloat16(), "is torch.bfloat16, but the input is torch.float16"),
    ],
)
def test_tensors_that_do_not_fit_raise(device, place, spoil, message):
    tensors = list(make(device, [4], 3, 5, F16))
    tensors[place] = spoil(tensors[place])
    with pytest.raises(RuntimeError, match=message):
        wgrad_gemm_accum_fp32(*tensors)


def test_compiles_as_one_graph(real_device):
    compiled = torch.compile(wgrad_gemm_accum_fp32, fullgraph=True, backend="aot_eager")
    assert_accumulates(compiled, *make(real_device, [2, 4], 8, 16, F16))
