from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from apexjit.ops import dense
from apexjit.runtime import cublas
from support.numerics import BF16, F16, F32, TOLERANCE

pytestmark = pytest.mark.gpu

ACTIVATIONS = {"none": torch.clone, "relu": F.relu, "gelu": lambda z: F.gelu(z, approximate="tanh")}


def matrix(rows, columns, dtype, transposed=False):
    values = torch.randn(rows, columns, device="cuda", dtype=dtype)
    return values.t().contiguous().t() if transposed else values


def error(got, expected):
    return (got - expected).norm() / expected.norm()


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
@pytest.mark.parametrize(
    "sizes", [(64, 128, 32), (37, 19, 45), (1024, 256, 1), (1, 1024, 256), (9, 1, 8), (8, 50001, 8)]
)
def test_every_layout_and_epilogue(dtype, sizes):
    rows, depth, columns = sizes
    for *transposed, biased, activation in product(*[(False, True)] * 3, ACTIVATIONS):
        a = matrix(rows, depth, dtype, transposed[0]) / depth**0.5
        b, bias = matrix(depth, columns, dtype, transposed[1]), matrix(1, columns, dtype)[0]
        got = cublas.product(a, b, bias if biased else None, activation, tf32=False)
        expected = ACTIVATIONS[activation](a.double() @ b.double() + bias * biased)
        assert error(got, expected) <= TOLERANCE[dtype]


def test_unusual_memory_is_left_to_torch():
    a, b = matrix(16, 16, F16), matrix(16, 16, F16)
    shifted = matrix(1, 257, F16)[0, 1:].view(16, 16)
    for other in (shifted, matrix(16, 32, F16)[:, ::2], a[:0], torch._neg_view(a), a.cpu()):
        assert cublas.product(other, b, None, "none", tf32=False) is None


@pytest.mark.parametrize("change", [torch.Tensor.half, lambda weight: weight[:8]])
def test_a_weight_that_changes_before_backward_is_refused(change):
    x, weight = matrix(16, 16, F32).requires_grad_(), matrix(16, 16, F32)
    y = dense.chain([x, weight, None], ["relu"])
    weight.data = change(weight.data)
    with pytest.raises(RuntimeError):
        y.sum().backward()


def test_a_replayed_layer_follows_torchs_choice_of_tf32():
    x, weight = matrix(256, 256, F32), matrix(256, 256, F32)
    expected = (x.double() @ weight.double().t()).relu()
    try:
        for precision in ["highest"] * 3 + ["high"] * 3 + ["highest"]:
            torch.set_float32_matmul_precision(precision)
            rough = error(dense.chain([x, weight, None], ["relu"]), expected) > 1e-5
            assert rough == (precision == "high")
    finally:
        torch.set_float32_matmul_precision("highest")


def test_threads_with_one_shape_keep_their_own_biases():
    x, weight = (torch.zeros(64, 64, device="cuda") for _ in range(2))

    def run(value):
        bias = torch.full([64], value, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            outputs = [dense.chain([x, weight, bias], ["relu"]) for _ in range(300)]
            return torch.stack(outputs).eq(value).all().item()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, [1.0, 2.0, 3.0, 4.0]))


@pytest.mark.parametrize("warm", [0, 3])
def test_a_cuda_graph_holds_the_products(warm):
    x, weight = matrix(24 + warm, 4096, F16), matrix(40, 4096, F16) / 64
    for _ in range(warm):
        dense.chain([x, weight, None], ["relu"])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = dense.chain([x, weight, None], ["relu"])
    x.normal_()
    graph.replay()
    assert error(y, (x.double() @ weight.double().t()).relu()) <= TOLERANCE[F16]
