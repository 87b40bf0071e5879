"""Every function, called with Apex's arguments, against a float64 oracle."""

import inspect
import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import amp_C
from apex.multi_tensor_apply import multi_tensor_applier
from support import optimizers as oracle
from support.numerics import BF16, F16, F32, F64, assert_matches
from support.optimizers import assert_same
from support.tensor_lists import doubles, tensor_rows

API = json.loads((Path(__file__).parents[1] / "conformance/api.json").read_text())
BETAS, EPS, LR = (0.9, 0.99), 1e-3, 0.5
INF = float("inf")

switch = st.sampled_from([0, 1])
decays = st.sampled_from([0, 0.1])
steps = st.sampled_from([1, 3, 500])
examples = settings(max_examples=25)


def mixes(pattern):
    """`h` marks a list that may be 16-bit while the `f` lists are float32."""
    rows = [[half if letter == "h" else F32 for letter in pattern] for half in (F32, F16, BF16)]
    return [*rows, [F64] * len(pattern)]


def draw_lists(data, device, pattern, squares=None):
    lists = data.draw(tensor_rows(device, mixes(pattern)))
    for tensor in lists[squares] if squares else ():
        tensor.abs_()
    return lists, list(zip(*map(doubles, lists), strict=True))


def call(name, device, lists, *args, flag=0):
    """Returns the function's result, and the flag afterwards."""
    flag = torch.tensor([flag], dtype=torch.int32, device=device)
    result = multi_tensor_applier(getattr(amp_C, f"multi_tensor_{name}"), flag, lists, *args)
    return result, flag.item()


def assert_rows(lists, rows, precision=None):
    for got, wanted in zip(zip(*lists, strict=True), rows, strict=True):
        for tensor, expected in zip(got, wanted, strict=True):
            coarse = precision if tensor.dtype is F64 else None
            assert_matches(tensor, expected, coarse)


def on(device, value, dtype=F32):
    return torch.tensor(value, dtype=dtype, device=device)


def test_signatures_are_those_of_apex():
    wanted = {name: entry for name, entry in API.items() if name.startswith("amp_C.")}
    assert len(wanted) == 17
    for name, entry in wanted.items():
        found = inspect.signature(getattr(amp_C, name.partition(".")[2])).parameters
        assert list(found) == [parameter[0] for parameter in entry["params"]]


@examples
@given(st.data(), st.sampled_from([-1, 0, 1]))
def test_scale_and_axpby(device, data, checked):
    (xs, ys, outs), rows = draw_lists(data, device, "hff")
    assert call("scale", device, [xs, outs], 0.3) == (None, 0)
    assert_rows([xs, outs], [(x, 0.3 * x) for x, _, _ in rows])
    assert call("axpby", device, (xs, ys, outs), 0.5, 2, checked) == (None, 0)
    assert_rows([xs, ys, outs], [(x, y, 0.5 * x + 2 * y) for x, y, _ in rows])


@pytest.mark.parametrize(("checked", "flags"), [(0, [1, 0]), (1, [0, 1]), (-1, [1, 1])])
def test_axpby_checks_the_chosen_input(device, checked, flags):
    bad, good, out = ([torch.full((8,), value, device=device)] for value in (INF, 1.0, 0.0))
    orders = [bad, good, out], [good, bad, out]
    assert [call("axpby", device, lists, 1, 1, checked)[1] for lists in orders] == flags


@examples
@given(st.data(), st.sampled_from([True, False, None]))
def test_norms(device, data, per_tensor):
    (xs, outs), rows = draw_lists(data, device, "hf")
    norms = torch.tensor([x.norm().item() for x, _ in rows], dtype=F64)
    for name, lists, args, factor in [
        ("l2norm", [xs], (), 1),
        ("l2norm_mp", [xs], (), 1),
        ("unscale_l2norm", [xs], (on(device, [0.25]),), 0.25),
        ("l2norm_scale", [xs, outs], (0.3,), 1),
    ]:
        (total, each), flag = call(name, device, lists, *args, per_tensor)
        assert_matches(total, factor * norms.norm().reshape(1), F32)
        assert_matches(each, factor * norms if per_tensor else norms[:0], F32)
        assert flag == 0
        assert (
            total.dtype
            == each.dtype
            == (F64 if any(x.dtype is F64 and x.numel() for x in xs) else F32)
        )
    assert_rows([xs, outs], [(x, 0.3 * x) for x, _ in rows])


def test_the_norm_of_no_tensors_is_zero_on_the_device_of_the_flag(device):
    (total, each), _ = call("l2norm", device, [[]], True)
    assert (total.tolist(), each.tolist(), total.device) == ([0], [], device)


def test_the_mixed_precision_norm_is_defined_whatever_the_flag_does(device):
    tensors = [torch.full((4,), value, device=device) for value in (INF, 3.0)]
    (total, each), flag = call("l2norm_mp", device, [tensors], True)
    assert (total.item(), each.tolist(), flag) == (INF, [INF, 6], 1)
    (total, each), flag = call("l2norm_mp", device, [tensors], True, flag=1)
    assert (total.item(), each.tolist(), flag) == (0, [0, 0], 1)


@examples
@given(st.data(), steps, switch, switch, decays)
def test_adam(device, data, step, mode, corrected, decay):
    lists, rows = draw_lists(data, device, "hhff", squares=3)
    options = EPS, step, mode, corrected, decay
    assert call("adam", device, lists, LR, *BETAS, *options, flag=1) == (None, 1)
    results = [oracle.adam_update(*row, BETAS, *options) for row in rows]
    wanted = [(g, p - LR * u, m, v) for (g, p, *_), (u, m, v) in zip(rows, results, strict=True)]
    assert_rows(lists, wanted)


@pytest.mark.parametrize("name", ["adam_capturable", "adam_capturable_master"])
@settings(max_examples=15)
@given(st.data(), steps, switch, switch, decays)
def test_capturable_adam(device, name, data, step, mode, corrected, decay):
    lists, rows = draw_lists(data, device, "hhfff" if "master" in name else "hhff", squares=3)
    count, factor = on(device, [step], torch.int32), on(device, [0.25])
    args = on(device, LR), *BETAS, EPS, count, mode, corrected, decay, factor
    assert call(name, device, lists, *args, flag=1) == (None, 1)
    assert_same(list(zip(*map(doubles, lists), strict=True)), rows)
    assert call(name, device, lists, *args) == (None, 0)
    wanted = []
    for g, p, m, v, *master in rows:
        w = master[0] if master else p
        u, m, v = oracle.adam_update(g / 4, w, m, v, BETAS, EPS, step, mode, corrected, decay)
        wanted.append((g / 4, w - LR * u, m, v, w - LR * u)[: len(lists)])
    assert_rows(lists, wanted)


@pytest.mark.parametrize("beta", [0, 0.5, 0.9, 0.999, 0.99999])
def test_bias_correction_on_the_device_keeps_float32_accuracy(device, beta):
    for step in (1, 2, 3, 100, 249, 251, 30_000, 20_000_000):
        g, p, m, v = ([torch.full((8,), value, device=device)] for value in (1.0, 0.0, 0.0, 0.0))
        args = on(device, 1.0), beta, beta, 0, on(device, [step], torch.int32), 1, 1, 0
        call("adam_capturable", device, [g, p, m, v], *args, on(device, [1.0]))
        assert -p[0][0].item() == pytest.approx(((1 - beta) / (1 - beta**step)) ** 0.5, rel=2e-6)


@pytest.mark.parametrize("pattern", ["hhh", "hffh"])
@settings(max_examples=15)
@given(st.data(), decays, st.sampled_from([(0, False), (0.9, False), (0.9, True)]), switch, switch)
def test_sgd(device, pattern, data, decay, momentum, first_run, late_decay):
    lists, rows = draw_lists(data, device, pattern)
    options = decay, momentum[0], 0.2, LR, momentum[1], first_run, late_decay
    assert call("sgd", device, lists, *options, 0.25, flag=1) == (None, 1)
    assert_same(list(zip(*map(doubles, lists), strict=True)), rows)
    assert call("sgd", device, lists, *options, 0.25) == (None, 0)
    results = [(g, *oracle.sgd(g / 4, p, buffer, *options)) for g, p, buffer, *_ in rows]
    assert_rows(lists, [(g, p, buffer, p)[: len(lists)] for g, p, buffer in results])


@examples
@given(st.data(), switch, decays)
def test_adagrad(device, data, mode, decay):
    lists, rows = draw_lists(data, device, "hhf", squares=2)
    assert call("adagrad", device, lists, LR, EPS, mode, decay, flag=1) == (None, 1)
    assert_rows(lists, [(row[0], *oracle.adagrad(*row, LR, EPS, mode, decay)) for row in rows])


@examples
@given(st.data(), steps, switch, decays, switch, switch, st.sampled_from([0, 2]))
def test_novograd(device, data, step, corrected, decay, averaging, mode, kind):
    lists, rows = draw_lists(data, device, "hhh")
    norms = torch.arange(1.0, len(rows) + 1, device=device)
    options = EPS, step, corrected, decay, averaging, mode, kind
    results = [
        (row[0], *oracle.novograd(*row, norm, LR, BETAS, *options))
        for row, norm in zip(rows, doubles(norms), strict=True)
    ]
    assert call("novograd", device, lists, norms, LR, *BETAS, *options) == (None, 0)
    assert_rows(lists, [result[:3] for result in results], F32)  # as the norms are float32
    assert_matches(norms, torch.tensor([float(result[3]) for result in results]))


@pytest.mark.parametrize(("name", "pattern"), [("lamb", "hhff"), ("lamb_mp", "hfffh")])
@settings(max_examples=15)
@given(st.data(), steps, switch, decays, switch, switch, st.sampled_from([0, 1, 8]), switch)
def test_lamb(device, name, pattern, data, step, corrected, decay, averaging, mode, limit, nvlamb):
    lists, rows = draw_lists(data, device, pattern, squares=3)
    options = corrected, decay, averaging, mode, on(device, [4.0])
    factor = 0.25 if limit == 1 else 1
    if name == "lamb":
        args = LR, *BETAS, EPS, step, *options, limit, nvlamb
    else:
        args = on(device, LR), *BETAS, EPS, on(device, [step], torch.int32), *options
        args += on(device, limit), nvlamb, on(device, [0.0]), on(device, [0.5])
        factor *= 0.5
        assert call(name, device, lists, *args, flag=1) == (None, 1)
        assert_same(list(zip(*map(doubles, lists), strict=True)), rows)
    assert call(name, device, lists, *args) == (None, 0)
    wanted = []
    for (g, p, m, v, *_), stored in zip(rows, doubles(lists[0]), strict=True):
        rule = BETAS, EPS, step, mode, corrected, decay, averaging
        u, m, v = oracle.adam_update(g * factor, p, m, v, *rule)
        p = p - LR * oracle.trust_ratio(p.norm(), stored.norm(), decay or nvlamb) * stored
        wanted.append((u, p, m, v, p)[: len(lists)])
    assert_rows(lists, wanted)


@examples
@given(st.data(), steps, decays, switch)
def test_lamb_in_two_stages(device, data, step, decay, nvlamb):
    lists, rows = draw_lists(data, device, "hffff", squares=3)
    each = torch.arange(len(rows), device=device) / 8
    grad_norm = on(data.draw(st.sampled_from([device, "cpu"])), [4.0])
    assert call("lamb_stage1_cuda", device, lists, each, step, *BETAS, EPS, grad_norm, 1.0)[1] == 0
    wanted = []
    for i, (g, p, m, v, _) in enumerate(rows):
        u, m, v = oracle.adam_update(g / 4, p, m, v, BETAS, EPS, step + 1, 1, 1, i / 8)
        wanted.append((g, p, m, v, u))
    assert_rows(lists, wanted)

    pair, weight_norms, update_norms = [lists[1], lists[4]], each.flip(0) * 4, each * 2
    rows = list(zip(*map(doubles, pair), weight_norms.tolist(), update_norms.tolist(), strict=True))
    args = weight_norms, update_norms, LR, decay, nvlamb
    assert call("lamb_stage2_cuda", device, pair, *args) == (None, 0)
    adaptive = decay or nvlamb
    assert_rows(pair, [(p - LR * oracle.trust_ratio(*n, adaptive) * u, u) for p, u, *n in rows])


def test_values_that_are_not_finite_raise_the_flag(device):
    def lists(count, bad):
        return [[torch.full((8,), INF if i == bad else 1.0, device=device)] for i in range(count)]

    one = on(device, [1.0])
    lamb = LR, *BETAS, EPS, 1, 1, 0.1, 1, 1, one, 1.0, False
    assert call("scale", device, lists(2, 0), 1)[1] == 1
    assert call("l2norm", device, lists(1, 0), False)[1] == 1
    assert call("unscale_l2norm", device, lists(1, 0), one, False)[1] == 1
    assert call("l2norm_scale", device, lists(2, 0), 1, False)[1] == 1
    novograd = one.clone(), LR, *BETAS, EPS, 1, 1, 0, 1, 1, 2
    assert call("novograd", device, lists(3, 0), *novograd)[1] == 1
    assert call("lamb", device, lists(4, 0), *lamb)[1] == 1
    assert call("lamb", device, lists(4, 1), *lamb)[1] == 1

    bad_grads, bad_weights = lists(4, 0), lists(4, 1)
    assert call("lamb_mp", device, bad_weights, *lamb, one, one)[1] == 1
    assert_same(bad_weights, lists(4, 1))
    assert call("lamb_mp", device, bad_grads, *lamb, one, one)[1] == 1
    assert bad_grads[1][0].eq(1).all()


def test_the_wrong_number_of_lists_is_named():
    with pytest.raises(RuntimeError, match=r"2 tensor lists \(inputs, outputs\), but got 1"):
        call("scale", "cpu", [[torch.ones(1)]], 1)


def test_update_scale_hysteresis(real_device):
    def run(start, overflows):
        scale, history = on(real_device, [start]), []
        trackers = on(real_device, [0], torch.int32), on(real_device, [2], torch.int32)
        for overflow in overflows:
            args = scale, *trackers, on(real_device, [overflow]), 2.0, 0.5, 2, 2
            assert amp_C.update_scale_hysteresis(*args) is scale
            history.append((scale.item(), *(tracker.item() for tracker in trackers)))
        return history

    assert run(8, [0, 0, 0, 1, 1, 1, 0]) == [
        *[(8, 1, 2), (16, 0, 2), (16, 1, 2)],
        *[(16, 0, 1), (8, 0, 0), (4, 0, -1), (4, 1, 2)],
    ]
    assert run(2.0**127, [0, 0])[-1] == (2.0**127, 0, 2)


def test_bias_correction_refuses_step_zero(device):
    lists = [[torch.ones(3, device=device)] for _ in range(4)]
    with pytest.raises(ValueError, match="step is 0"):
        call("adam", device, lists, LR, *BETAS, EPS, 0, 1, 1, 0)
    assert all(tensor.eq(1).all() for (tensor,) in lists)
