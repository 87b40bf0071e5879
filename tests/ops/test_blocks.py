import pytest
import torch

from apex.contrib.focal_loss.focal_loss import focal_loss
from apex.contrib.index_mul_2d import index_mul_2d
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.transformer import functional
from apex.transformer.functional import fused_softmax
from apexjit.ops import blocks
from support import unary
from support.numerics import BF16, F32, F64, assert_matches


def use_blocks_of(monkeypatch, size):
    monkeypatch.setattr(blocks, "_block_size", lambda: size)


@pytest.mark.parametrize(("size", "count"), [(1, 30), (14, 18), (40, 6), (105, 2), (210, 1)])
def test_blocks_cover_each_row_once_and_follow_broadcasting(monkeypatch, size, count):
    use_blocks_of(monkeypatch, size)
    x, by_batch, by_row = torch.randn(2, 3, 5, 7), torch.randn(2, 1, 1, 7), torch.randn(5, 1)
    assert len(list(blocks.blocks(x, by_batch, None, by_row))) == count
    y = blocks.blockwise(lambda x, a, _, b: x.flip(-1) * a + b, x, by_batch, None, by_row)
    assert y.equal(x.flip(-1) * by_batch + by_row)


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_trace_does_not_record_the_cuts(monkeypatch):
    use_blocks_of(monkeypatch, 4)
    traced = torch.jit.trace(lambda x: blocks.blockwise(torch.neg, x), torch.ones(3, 4))
    assert traced(torch.ones(5, 4)).equal(-torch.ones(5, 4))


def operators(dtype):
    """Each with the shape of its input."""
    mask, angles = torch.rand(2, 1, 9, 9) < 0.3, torch.randn(9, 1, 1, 4)
    mask[0, 0, 1] = True
    tables, starts = torch.randn(4, 1, 3, 1, 4), torch.tensor([0, 2, 8])
    labels, table = torch.randint(-2, 5, (30,)), torch.randn(300, 40, dtype=dtype)
    index = torch.randint(-300, 300, (300,))
    return {
        "masked": (lambda x: fused_softmax.scaled_masked_softmax(x, mask, 0.7), (2, 3, 9, 9)),
        "causal": (
            lambda x: fused_softmax.scaled_upper_triang_masked_softmax(x, None, 0.7),
            (2, 3, 9, 9),
        ),
        "rope": (lambda x: functional.fused_apply_rotary_pos_emb(x, angles, True), (9, 2, 7, 6)),
        "packed": (
            lambda x: functional.fused_apply_rotary_pos_emb_thd(x, starts, angles),
            (9, 7, 6),
        ),
        "images": (
            lambda x: functional.fused_apply_rotary_pos_emb_2d(x, 3, 3, *tables),
            (2, 9, 3, 8),
        ),
        "entropy": (lambda x: SoftmaxCrossEntropyLoss.apply(x, labels.abs(), 0.1, 2), (30, 6)),
        "focal": (lambda x: focal_loss(x, labels, torch.tensor(3.0), 5, 0.25, 2, 0.1), (30, 6)),
        "table": (lambda x: index_mul_2d(x, table, index), (300, 40)),
        "factor": (lambda x: index_mul_2d(table, x, index), (300, 40)),
    }


@pytest.mark.parametrize("dtype", [F32, BF16, F64])
@pytest.mark.parametrize("name", operators(F32))
def test_twins_give_the_same_in_blocks(monkeypatch, name, dtype):
    function, shape = operators(dtype)[name]
    x = torch.randn(shape, dtype=dtype)
    *whole, grad = unary.value_and_gradient(function, x)
    use_blocks_of(monkeypatch, 20)
    for got, wanted in zip(unary.value_and_gradient(function, x, grad), whole, strict=False):
        assert (got.dtype, got.stride()) == (wanted.dtype, wanted.stride())
        assert_matches(got, wanted)


@pytest.mark.parametrize("name", ["masked", "causal", "table"])
def test_a_batch_of_gradients_is_not_cut(monkeypatch, name):
    use_blocks_of(monkeypatch, 20)
    function, shape = operators(BF16)[name]
    x = torch.randn(shape, dtype=BF16, requires_grad=True)
    grads = torch.randn(2, *shape, dtype=BF16)
    (got,) = torch.autograd.grad(function(x), x, grads, is_grads_batched=True)
    for dx, grad in zip(got, grads, strict=True):
        assert_matches(dx, unary.value_and_gradient(function, x, grad)[1])
