import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apexjit.ops import lists
from support.numerics import BF16, F16, F32, F64, assert_matches
from support.tensor_lists import doubles, tensor_lists


def new_flag(device):
    return torch.zeros(1, dtype=torch.int32, device=device)


@settings(max_examples=20)
@given(st.data())
def test_scale(device, data):
    sources, targets = data.draw(tensor_lists(2, device))
    lists.scale(sources, targets, 0.3, found_inf=(flag := new_flag(device)))
    for source, target in zip(doubles(sources), targets, strict=True):
        assert_matches(target, source * 0.3)
    assert flag.item() == 0


@settings(max_examples=15)
@given(st.data())
def test_axpby_in_place_with_a_tensor_scalar(device, data):
    xs, ys = data.draw(tensor_lists(2, device))
    expected = [0.5 * x - 2 * y for x, y in zip(doubles(xs), doubles(ys), strict=True)]
    lists.axpby(xs, ys, ys, torch.tensor([0.5], device=device), -2)
    for y, oracle in zip(ys, expected, strict=True):
        assert_matches(y, oracle)


@settings(max_examples=20)
@given(st.data())
def test_norms(device, data):
    (tensors,) = data.draw(tensor_lists(1, device))
    total, each = lists.norms(tensors)
    oracle = torch.tensor([t.norm().item() for t in doubles(tensors)], dtype=F64)
    assert_matches(each, oracle, F32)
    assert_matches(total, oracle.norm(), F32)
    largest = [t.abs().max().item() if t.numel() else 0 for t in doubles(tensors)]
    assert lists.max_norms(tensors).tolist() == largest


@pytest.mark.parametrize("poison", [float("inf"), -float("inf"), float("nan")])
@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_a_value_that_is_not_finite_raises_the_flag(device, dtype, poison):
    clean = [torch.ones(n, dtype=dtype, device=device) for n in (8, 2051)]
    bad = [t.clone() for t in clean]
    bad[1][-1] = poison
    out = [torch.empty_like(t) for t in clean]

    def raised(op, *args, **options):
        op(*args, found_inf=(flag := new_flag(device)), **options)
        return flag.item()

    assert raised(lists.scale, bad, out, 1) == 1
    assert raised(lists.norms, bad) == 1
    assert raised(lists.max_norms, bad) == 1
    assert raised(lists.axpby, bad, clean, out, 1, 1, check="x") == 1
    assert raised(lists.axpby, bad, clean, out, 1, 1, check="y") == 0
    assert raised(lists.axpby, clean, bad, out, 1, 1, check="x") == 0
    assert raised(lists.axpby, clean, bad, out, 1, 1) == 1
    assert_matches(lists.max_norms(bad), torch.tensor([1, abs(poison)]))


def test_overflow_in_the_target_alone_leaves_the_flag(device):
    source, target = torch.full((5,), 3e38, device=device), torch.zeros(5, dtype=F16, device=device)
    lists.scale([source], [target], 1, found_inf=(flag := new_flag(device)))
    assert target.isinf().all()
    assert flag.item() == 0


def test_squared_norms_take_a_factor_and_a_skip(device):
    tensors = [torch.full((4,), 3.0, device=device)]
    assert lists.squared_norms(tensors, factor=0.5).tolist() == [9]
    assert lists.squared_norms(tensors, skip=new_flag(device)).tolist() == [36]
    assert lists.squared_norms(tensors, skip=new_flag(device) + 1).tolist() == [0]


def test_the_norm_of_a_long_tensor_keeps_float32_accuracy(real_device):
    tensor = torch.rand(9_000_001, device=real_device)
    assert_matches(lists.norms([tensor])[0], tensor.double().norm())


@pytest.mark.parametrize("dtype", [F32, BF16, F64])
def test_short_tensors_among_long_ones_keep_their_own_norms(real_device, dtype):
    shapes = [(3, 2), (900,), (), (0,), (512,), (513,), (2, 5)]
    tensors = [torch.rand(shape, dtype=dtype, device=real_device) + 1 for shape in shapes]
    tensors[0] = 1e9 * tensors[0].t()
    tensors[2].fill_(torch.inf)
    got = lists.squared_norms(tensors, factor=0.5, found_inf=(flag := new_flag(real_device)))
    for square, tensor in zip(got, doubles(tensors), strict=True):
        assert_matches(square, (0.5 * tensor).square().sum())
    assert flag.item() == 1


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    tensor = torch.zeros(2**31 + 4096, dtype=F16, device="cuda")
    tensor[-1] = 3
    lists.scale([tensor], [tensor], 2)
    lists.axpby([tensor], [tensor], [tensor], 1, 1)
    assert tensor[-1].item() == 12
    assert lists.norms([tensor])[0].item() == lists.max_norms([tensor]).item() == 12
