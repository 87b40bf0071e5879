import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from apex.contrib.clip_grad import clip_grad_norm_
from support.numerics import BF16, F16, F32, F64, assert_matches
from support.optimizers import give_grads, parameters
from support.tensor_lists import doubles, tensor_lists


@settings(max_examples=25)
@given(st.data(), st.sampled_from([0.5, 1000]))
def test_clips_any_dtypes_and_layouts(device, data, limit):
    (grads,) = data.draw(tensor_lists(1, device))
    params, before = [torch.empty_like(grad) for grad in grads], doubles(grads)
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    norm = torch.tensor([grad.norm().item() for grad in before], dtype=F64).norm()
    assert_matches(clip_grad_norm_(iter([torch.ones(1), *params]), limit), norm, F32)
    for grad, old in zip(grads, before, strict=True):
        factor = min(1, limit / (norm.item() + 1e-6))
        assert_matches(grad, old * factor, F32 if grad.dtype is F64 else None)


def test_the_norm_of_bfloat16_gradients_is_not_rounded(device):
    give_grads(params := parameters(device, BF16, [(1000,)]), 0)
    wanted, norm = params[0].grad.double().norm(), clip_grad_norm_(params[0], 1)
    assert norm.dtype is F32
    assert_matches(norm, wanted)


@pytest.mark.parametrize("norm_type", [1, 2, "inf"])
@pytest.mark.parametrize("poison", [1.0, float("inf"), float("nan")])
def test_agrees_with_torch(device, norm_type, poison):
    results = []
    for clip in (clip_grad_norm_, torch.nn.utils.clip_grad_norm_):
        give_grads(params := parameters(device), 0)
        params[0].grad[0, 0] = poison
        results.append([clip(params, 0.5, norm_type), *(param.grad for param in params)])
    torch.testing.assert_close(*results, equal_nan=True)


def test_error_if_nonfinite_leaves_the_gradients(device):
    param = torch.zeros(2, device=device)
    param.grad = torch.tensor([3, float("inf")], device=device)
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_([param], 1, error_if_nonfinite=True)
    assert param.grad[0] == 3


def test_no_gradients_give_zero():
    assert clip_grad_norm_([torch.ones(1)], 1).equal(torch.tensor(0.0))


def test_complex_gradients_are_clipped_too():
    params = [torch.zeros(1, dtype=torch.complex64), torch.zeros(1)]
    params[0].grad, params[1].grad = torch.tensor([3 + 4j]), torch.tensor([12.0])
    assert clip_grad_norm_(iter(params), 6.5).item() == 13
    torch.testing.assert_close(params[0].grad, torch.tensor([1.5 + 2j]))


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_the_factor_is_not_rounded_to_16_bits(dtype):
    give_grads(params := parameters("cpu", dtype, [(1000,)]), 0)
    before, norm = params[0].grad.float(), clip_grad_norm_(params, 7)
    assert params[0].grad.equal((before * (7 / (norm + 1e-6))).to(dtype))
