"""The values from each function of distributed_adam_cuda."""

import pytest
import torch

import distributed_adam_cuda as functions
from support.numerics import BF16, F16, F32, assert_matches

LR, BETA1, BETA2, EPS, STEP, DECAY, SCALE = 0.1, 0.8, 0.9, 1e-3, 3, 0.2, 0.25


def oracle(p, m, v, g, mode, correct):
    p, m, v, g = (tensor.double() for tensor in (p, m, v, g))
    g = g * SCALE + (0 if mode else DECAY * p)
    m, v = BETA1 * m + (1 - BETA1) * g, BETA2 * v + (1 - BETA2) * g * g
    first, second = (1 - beta**STEP if correct else 1 for beta in (BETA1, BETA2))
    update = m / first / ((v / second).sqrt() + EPS) + (DECAY * p if mode else 0)
    return p - LR * update, m, v


def call(function, flag, tensors, mode=1, correct=1, lr=LR, step=STEP):
    flag, scale = (torch.tensor([value], device=tensors[0].device) for value in (flag, SCALE))
    lists = [[tensor] for tensor in tensors]
    function(65536, flag.int(), lists, scale, lr, BETA1, BETA2, EPS, step, mode, correct, DECAY)


def draw(device, *dtypes):
    return [torch.rand(2051).to(device, dtype) for dtype in dtypes]


@pytest.mark.parametrize(
    ("state", "grad", "out"), [(F32, F32, F32), (F32, BF16, F16), (F16, F32, BF16)]
)
@pytest.mark.parametrize(("mode", "correct"), [(0, 1), (1, 0)])
def test_adam_ignores_the_flag(device, state, grad, out, mode, correct):
    p, m, v, g, p_out = tensors = draw(device, state, state, state, grad, out)
    expected, original = oracle(p, m, v, g, mode, correct), g.clone()
    call(functions.multi_tensor_fused_adam, 1, tensors, mode, correct)
    for got, wanted in zip((p, m, v, p_out), (*expected, expected[0]), strict=True):
        assert_matches(got, wanted)
    assert torch.equal(g, original)


@pytest.mark.parametrize("flag", [0, 1])
def test_capturable_adam_obeys_the_flag(device, flag):
    p, m, v, g, p_out = tensors = draw(device, F32, F32, F32, F32, F32)
    new = oracle(p, m, v, g, 1, 1)
    expected = [tensor.clone() for tensor in (p, m, v, p_out)] if flag else [*new, new[0]]
    lr, step = torch.tensor(LR, device=device), torch.tensor([STEP], device=device).int()
    call(functions.multi_tensor_fused_adam_capturable, flag, tensors, lr=lr, step=step)
    for got, wanted in zip((p, m, v, p_out), expected, strict=True):
        assert_matches(got, wanted)


def master_of(rounded, remainder):
    """The high half is the parameter's bits, less one if the low half is negative."""
    high = rounded.view(torch.int16) - (remainder < 0).short()
    return torch.stack([remainder, high], 1).view(F32).flatten()


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("in_place", [False, True])
def test_remainders_carry_all_of_float32(device, mode, in_place):
    m, v, g, p_out = draw(device, F32, F32, BF16, BF16)
    p = torch.randn(2051).to(device, BF16)
    remainder = torch.randint(-(2**15), 2**15, (2051,)).to(device, torch.int16)
    g[0], p_out = torch.nan, p if in_place else p_out
    master, *moments = oracle(master_of(p, remainder), m, v, g, mode, 1)
    function = functions.multi_tensor_fused_adam_with_param_remainders
    call(function, 0, [p, remainder, m, v, g, p_out], mode)
    for got, wanted in zip((master_of(p_out, remainder), m, v), (master, *moments), strict=True):
        assert_matches(got, wanted)
    assert_matches(p_out, master)


def test_a_zeroed_weight_ignores_its_old_remainder(device):
    p, remainder = (
        torch.tensor([0.0, -0.0]).to(device, BF16),
        torch.tensor([-5, -5]).to(device).short(),
    )
    m, v, g = torch.zeros(3, 2, device=device)
    call(functions.multi_tensor_fused_adam_with_param_remainders, 0, [p, remainder, m, v, g, p])
    assert p.tolist() == remainder.tolist() == [0, 0]


def test_wrong_lists_are_refused():
    with pytest.raises(RuntimeError, match="Expected 5 tensor lists"):
        call(functions.multi_tensor_fused_adam, 0, draw("cpu", F32))
    function = functions.multi_tensor_fused_adam_with_param_remainders
    with pytest.raises(RuntimeError, match=r"must be torch\.bfloat16, not torch\.float16"):
        call(function, 0, draw("cpu", F16, torch.int16, F32, F32, F32, BF16))
