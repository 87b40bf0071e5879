import subprocess
import sys

import pytest
import torch

import fused_index_mul_2d
from apex.contrib.index_mul_2d import index_mul_2d
from apex.contrib.index_mul_2d.index_mul_2d import IndexMul2d_, index_mul_2d_backward
from support.numerics import BF16, F16, F32, F64, FLOATS, assert_matches


def formula(table, factor, index):
    return table[index] * factor


def make(device, entries, rows, width, dtype=F32):
    sizes = entries, rows
    table, factor = (torch.randn(n, width, device=device).to(dtype).requires_grad_() for n in sizes)
    return table, factor, torch.randint(-entries, max(entries, 1), (rows,), device=device)


def widened(*tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def assert_right(table, factor, index, run=index_mul_2d):
    y, wide = run(table, factor, index), widened(table, factor)
    expected, grad = formula(*wide, index), torch.randn_like(y)
    before = grad.clone()
    results = y, *torch.autograd.grad(y, (table, factor), grad)
    assert torch.equal(grad, before)
    for got, wanted in zip(
        results, (expected, *torch.autograd.grad(expected, wide, grad)), strict=True
    ):
        assert got.dtype == table.dtype
        assert_matches(got, wanted)


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_dtype(device, dtype):
    assert_right(*make(device, 9, 41, 24, dtype))


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1),
        (1, 150, 3),
        (5, 300, 2),
        (50, 17, 300),
        (2**16 - 1, 9, 1),
        (2**16, 9, 1),
        (5, 0, 4),
        (0, 0, 4),
        (3, 4, 0),
    ],
)
def test_awkward_shapes(device, shape):
    table, factor, index = make(device, *shape)
    index[:1] = len(table) - 1
    assert_right(table, factor, index)


@pytest.mark.parametrize("counts", [[8, 8, 16, 1], [7, 10, 0, 7, 17], [1] * 9 + [30, 1]])
def test_sums_that_end_on_and_off_the_boundaries_of_runs(device, counts):
    table, factor, _ = make(device, len(counts), sum(counts), 4)
    index = torch.repeat_interleave(torch.tensor(counts))[torch.randperm(sum(counts))]
    assert_right(table, factor, index.to(device))


@pytest.mark.parametrize("entries", [7, 2**16 - 1, 2**16])
def test_rows_that_are_too_many_to_sort_by_counting(kernel_device, monkeypatch, entries):
    monkeypatch.setattr("apexjit.kernels.index_mul._MOST_ROWS_TO_COUNT", 0)
    table, factor, index = make(kernel_device, entries, 300, 1)
    index[0] = entries - 1
    assert_right(table, factor, index)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((700, 19999, 24), F32),
        ((3, 100003, 64), BF16),
        ((70000, 300007, 130), F16),
        ((900, 2000003, 3), F32),
    ],
)
def test_large_inputs_are_right_and_repeatable(kernel_device, shape, dtype):
    table, factor, index = make(kernel_device, *shape, dtype)
    for _ in range(3):  # the third pass may be replayed
        assert_right(table, factor, index.random_(len(table)))
    first, second = (index_mul_2d_backward(table, factor, index, factor)[0] for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.gpu
def test_two_billion_elements(kernel_device):
    rows = 2**21 + 1
    table, factor = (torch.ones(rows, 1024, device=kernel_device, dtype=F16) for _ in range(2))
    table[-1], factor[-1], index = 2, 3, torch.arange(rows, device=kernel_device)
    y = index_mul_2d(table, factor, index)
    for result, last in zip(
        (y, *index_mul_2d_backward(table, factor, index, y)), (6, 18, 12), strict=True
    ):
        assert result[-1].eq(last).all() and result[:-1].eq(1).all()


def test_strides_and_int32_indices_on_the_host(device):
    table, factor, index = make(device, 6, 20, 10)
    assert_right(table[:, ::2], factor.t()[:5, :10].t(), index.int()[::2])
    assert_right(table, factor[:1].expand(20, 10), index.cpu())


def test_half_gradients_are_summed_in_float32(device):
    table = torch.ones(1, 2, device=device, dtype=F16)
    factor = torch.tensor([2048.0] + [1.0] * 40, device=device, dtype=F16)[:, None].expand(41, 2)
    index = torch.zeros(41, dtype=torch.int64, device=device)
    assert index_mul_2d_backward(table, factor, index, torch.ones_like(factor))[0].eq(2088).all()


@pytest.mark.parametrize("trained", [0, 1])
def test_frozen_input(device, trained):
    *inputs, index = make(device, 4, 11, 5)
    inputs[1 - trained].requires_grad_(False)
    gradients = (
        torch.autograd.grad(f(*inputs, index).sum(), inputs[trained])
        for f in (index_mul_2d, formula)
    )
    assert_matches(*(gradient for (gradient,) in gradients))


@pytest.mark.parametrize("changed", range(3))
def test_changing_an_input_before_backward_raises(device, changed):
    inputs = make(device, 4, 6, 3)
    y = IndexMul2d_.apply(*inputs)
    inputs[changed].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_second_and_third_derivatives(real_device):
    table, factor, index = make(real_device, 2, 3, 2, F64)
    assert torch.autograd.gradgradcheck(lambda *t: index_mul_2d(*t, index), (table, factor))
    assert torch.autograd.gradgradcheck(
        lambda a, b, grad: index_mul_2d_backward(a, b, index, grad),
        widened(table, factor, factor + 1),
    )


def test_torch_func(device):
    table, factor, index = make(device, 3, 5, 2)
    got, expected = (torch.func.jacrev(f)(table, factor, index) for f in (index_mul_2d, formula))
    assert_matches(got, expected)


@pytest.mark.parametrize("run", [index_mul_2d, lambda *inputs: IndexMul2d_.apply(*inputs)])
def test_compiles_as_one_graph(real_device, run):
    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert_right(*make(real_device, 4, 9, 6, F16), compiled)


def test_the_gradients_compile_and_stay_differentiable():
    table, factor, index = make("cpu", 4, 9, 6)

    def penalty(table, factor):
        dtable, dfactor = index_mul_2d_backward(table, factor, index, 2 * factor)
        return dtable.square().sum() + dfactor.square().sum()

    runs = torch.compile(penalty, fullgraph=True, backend="aot_eager"), penalty
    gradients = (torch.autograd.grad(run(table, factor), (table, factor)) for run in runs)
    for got, expected in zip(*gradients, strict=True):
        assert_matches(got, expected)


@pytest.mark.parametrize(
    ("place", "spoil", "message"),
    [
        (0, lambda table: table[:, 1:], r"got \[4, 2\], \[6, 3\] and \[6\]"),
        (0, lambda table: table[:0], "no rows"),
        (1, lambda factor: factor.half(), "torch.float32 and torch.float16"),
        (2, lambda index: index[1:], "needs the shapes"),
        (2, lambda index: index.bool(), "int64 or int32"),
    ],
)
def test_tensors_that_do_not_fit_raise(device, place, spoil, message):
    inputs = list(make(device, 4, 6, 3))
    inputs[place] = spoil(inputs[place])
    with pytest.raises((RuntimeError, IndexError), match=message):
        index_mul_2d(*inputs)


@pytest.mark.parametrize("bad", [4, -5, 2**32])
def test_an_index_out_of_range_raises_on_the_cpu(bad):
    table, factor, index = make("cpu", 4, 6, 3)
    index[2] = bad
    with pytest.raises(IndexError):
        index_mul_2d(table, factor, index)
    gradients = torch.zeros_like(table), torch.zeros_like(factor)
    with pytest.raises(IndexError):
        fused_index_mul_2d.float_backward(*gradients, factor, table, factor, index)


@pytest.mark.gpu
def test_an_index_out_of_range_is_an_assertion_on_the_gpu():
    script = """if True:
        import os, torch
        os.environ["APEXJIT_BACKEND"] = "triton"
        from apex.contrib.index_mul_2d import index_mul_2d
        ones = torch.ones(2, 8, device="cuda")
        index_mul_2d(ones, ones, torch.tensor([0, 2], device="cuda")).cpu()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode and "index_mul_2d: index out of bounds" in done.stdout + done.stderr


@pytest.mark.parametrize(("prefix", "dtype"), [("float", F32), ("half", F16)])
def test_compiled_module(device, prefix, dtype):
    forward, backward, backward_backward = (
        getattr(fused_index_mul_2d, f"{prefix}_{name}")
        for name in ("forward", "backward", "backward_backward")
    )
    a, b, index = make(device, 5, 19, 6, dtype)
    dda, ddb, dy = map(torch.randn_like, (a, b, b))
    wide = wide_a, wide_b, wide_dy = widened(a, b, dy)
    expected = formula(wide_a, wide_b, index)
    first = torch.autograd.grad(expected, wide[:2], wide_dy, create_graph=True)
    second = torch.autograd.grad(first, wide, (dda, ddb))

    out, da, db = torch.empty_like(b), torch.zeros_like(a), b.new_empty(6, 19).t()
    assert forward(out, a, b, index) is None
    assert backward(da, db, dy, a, b, index) is None
    for got, wanted in zip((out, da, db), (expected, *first), strict=True):
        assert_matches(got, wanted)
    assert backward_backward(out, da.zero_(), db, dy, dda, ddb, a, b, index) is None
    for got, wanted in zip((da, db, out), second, strict=True):
        assert_matches(got, wanted)
        assert not got.requires_grad
    with pytest.raises(RuntimeError, match="grad_in1 must be"):
        backward(da[1:], db, dy, a, b, index)
    with pytest.raises(RuntimeError, match="gradient must be"):
        backward(da, db, dy[1:], a, b, index)
