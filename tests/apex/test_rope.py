from itertools import pairwise

import pytest
import torch

import fused_rotary_positional_embedding as compiled
from apex.transformer.functional import fused_rope as ops
from support import unary
from support.numerics import BF16, F16, F32, F64, assert_matches


def turned(x, cos, sin):
    rotated = cos.shape[-1]
    x, rest = x[..., :rotated], x[..., rotated:]
    x1, x2 = x.chunk(2, -1)
    return torch.cat([x * cos.double() + torch.cat([-x2, x1], -1) * sin.double(), rest], -1)


def by_angles(x, angles):
    return turned(x, angles.double().cos(), angles.double().sin())


def packed(x, starts, angles):
    y = x.clone()
    for start, end in pairwise(starts.tolist()):
        length = min(end - start, len(angles))
        y[start : start + length] = by_angles(x[start : start + length], angles[:length, 0])
    return y


def image(x, height, width, cos_h, sin_h, cos_w, sin_w):
    down, across = x.unflatten(1, (height, width)).chunk(2, -1)
    down = turned(down, cos_h[:, :height, None], sin_h[:, :height, None])
    across = turned(across, cos_w[:, None, :width], sin_w[:, None, :width])
    return torch.cat([down, across], -1).flatten(1, 2)


def layout(name, device, dtype=F32, heads=3, width=16, rotated=12):
    """The function, its Function, its oracle, an input, and the other arguments."""

    def table(*shape):  # strided, and with halves that differ
        return torch.randn(*shape[:-1], 2 * shape[-1], device=device)[..., ::2]

    def tokens(*shape):
        return torch.randn(*shape, heads, width, device=device, dtype=dtype)

    if name == "angles":
        others = [table(5, 1, 1, rotated)]
        return ops.fused_apply_rotary_pos_emb, ops.FusedRoPEFunc, by_angles, tokens(5, 2), others
    if name == "cached":
        others = [table(5, 1, 1, rotated).to(dtype) for _ in range(2)]
        function = ops.fused_apply_rotary_pos_emb_cached
        return function, ops.FusedRoPECachedFunc, turned, tokens(5, 2), others
    if name == "thd":  # with an empty sequence, and two tokens of padding
        starts = torch.tensor([0, 3, 3, 9, 10, 12], dtype=torch.int32, device=device)
        others = [starts.repeat_interleave(2)[::2], table(6, 1, 1, rotated)]
        return ops.fused_apply_rotary_pos_emb_thd, ops.FusedRoPETHDFunc, packed, tokens(14), others
    others = [2, 3, *(table(1, side, 1, width // 2) for side in (4, 4, 3, 3))]
    return ops.fused_apply_rotary_pos_emb_2d, ops.FusedRoPE2DFunc, image, tokens(2, 6), others


LAYOUTS = ["angles", "cached", "thd", "2d"]


def agrees(function, oracle, x, others, grad=None):
    return unary.assert_agrees(
        lambda x: function(x, *others), lambda x: oracle(x, *others), x, grad
    )


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, F32) for name in LAYOUTS), ("cached", BF16), ("thd", F64)], ids=str
)
def test_every_layout_and_dtype(device, name, dtype):
    function, _, oracle, x, others = layout(name, device, dtype)
    y, _ = agrees(function, oracle, x, others)
    assert y.dtype == dtype and y.is_contiguous()


@pytest.mark.parametrize(
    ("name", "heads", "width", "rotated"),
    [("angles", 1, 4, 2), ("thd", 8, 128, 128), ("2d", 12, 72, 36), ("angles", 2, 260, 64)],
)
def test_any_heads_and_widths(device, name, heads, width, rotated):
    function, _, oracle, x, others = layout(name, device, F16, heads, width, rotated)
    agrees(function, oracle, x, others)


@pytest.mark.parametrize("name", ["thd", "2d"])
def test_any_strides(device, name):
    function, _, oracle, x, others = layout(name, device, heads=4)
    from_qkv = torch.cat([x, x, x], -1)[..., 15:31]
    for view in from_qkv, x.mT.contiguous().mT, x.transpose(0, 1).contiguous().transpose(0, 1):
        y, _ = agrees(function, oracle, view, others, torch.randn_like(x[:1]).expand_as(x))
        assert y.is_contiguous()


@pytest.mark.parametrize("name", ["angles", "cached"])
def test_output_memory_can_be_batch_major(device, name):
    function, _, _, x, others = layout(name, device)
    y, dx, grad = unary.value_and_gradient(lambda x: function(x, *others, True), x)
    assert y.transpose(0, 1).is_contiguous() and dx.transpose(0, 1).is_contiguous()
    plain = unary.value_and_gradient(lambda x: function(x, *others), x, grad)
    assert torch.equal(y, plain[0]) and torch.equal(dx, plain[1])


def test_angles_of_very_long_contexts(device):
    angles = torch.logspace(-4, 7, 64 * 32, device=device).view(64, 1, 1, 32)
    x = torch.randn(64, 1, 2, 32, device=device)
    for sign in 1, -1:
        agrees(ops.fused_apply_rotary_pos_emb, by_angles, x, [sign * angles])


def test_arithmetic_is_float32_rounded_once(device):
    x = torch.ones(1, 1, 1, 2, device=device, dtype=BF16)
    cos = torch.full((1, 1, 1, 2), 0.5 + 2**-12, device=device)
    assert ops.fused_apply_rotary_pos_emb_cached(x, cos, cos - 2**-12)[0, 0, 0, 0] == 2**-12


@pytest.mark.parametrize("sequences", [0, 1, 2, 37])
def test_any_number_of_packed_sequences(device, sequences):
    starts = torch.randint(4, (sequences + 1,), device=device).cumsum(0)
    x = torch.randn(int(starts[-1]) + 2, 1, 8, device=device)
    others = [starts, torch.randn(3, 1, 1, 8, device=device)]
    agrees(ops.fused_apply_rotary_pos_emb_thd, packed, x, others)


@pytest.mark.parametrize(
    ("starts", "message"),
    [
        ([0, 2, 8], "6 tokens"),
        ([0, 4, 2], "must rise"),
        ([0, 4, 8, 11], "must rise"),
        ([-1, 2], "must rise"),
    ],
)
def test_wrong_boundaries_on_the_host_raise(device, starts, message):
    x, angles = torch.zeros(10, 1, 8, device=device), torch.zeros(4, 1, 1, 8, device=device)
    with pytest.raises(RuntimeError, match=message):
        ops.fused_apply_rotary_pos_emb_thd(x, torch.tensor(starts), angles)


@pytest.mark.gpu
def test_boundaries_on_the_device_never_index_outside_the_table(kernel_device):
    x, angles = torch.randn(10, 2, 8).cuda(), torch.randn(4, 1, 1, 8).cuda()
    agrees(ops.fused_apply_rotary_pos_emb_thd, packed, x, [torch.tensor([0, 2, 9]).cuda(), angles])
    wild = torch.tensor([-(2**31), 2**31 - 1, -(2**30), 2**30], dtype=torch.int32).cuda()
    assert torch.equal(ops.fused_apply_rotary_pos_emb_thd(x, wild, angles), x)


def test_wrong_shapes_and_dtypes_raise(device):
    x, table = torch.zeros(4, 2, 1, 8, device=device), torch.zeros(4, 1, 1, 8, device=device)
    side = torch.zeros(1, 2, 1, 4, device=device)
    for message, function, *arguments in [
        ("positions", ops.fused_apply_rotary_pos_emb, x, table[:3]),
        ("positions", ops.fused_apply_rotary_pos_emb, x[:3], table),
        ("even", ops.fused_apply_rotary_pos_emb, x, table[..., :5]),
        ("up to the input's 6", ops.fused_apply_rotary_pos_emb, x[..., :6], table),
        ("float32", ops.fused_apply_rotary_pos_emb, x, table.half()),
        ("floating-point", ops.fused_apply_rotary_pos_emb, x.long(), table),
        ("sequence, batch", ops.fused_apply_rotary_pos_emb, x[0], table),
        ("one shape", ops.fused_apply_rotary_pos_emb_cached, x, table, table[..., :4]),
        ("cu_seqlens", ops.fused_apply_rotary_pos_emb_thd, x[0], torch.tensor([0.0, 2]), table),
        ("pixels", ops.fused_apply_rotary_pos_emb_2d, x, 2, 2, side, side, side, side),
        ("2 or more", ops.fused_apply_rotary_pos_emb_2d, x, 1, 2, side, side, *[side[:, :1]] * 2),
        ("height, width", compiled.forward_2d, x, side, side, side, side),
    ]:
        with pytest.raises(RuntimeError, match=message):
            function(*arguments)


@pytest.mark.parametrize("name", LAYOUTS)
def test_empty_input(device, name):
    function, _, _, x, others = layout(name, device)
    if name == "thd":
        x, others[0] = x[:0], others[0][:1]
    else:
        x = x[:0] if name == "2d" else x[:, :0]
    y, dx, _ = unary.value_and_gradient(lambda x: function(x, *others), x)
    assert y.shape == dx.shape == x.shape


@pytest.mark.parametrize("name", LAYOUTS)
def test_functions_and_the_compiled_module(device, name):
    function, autograd_function, _, x, others = layout(name, device)
    y, dx, grad = unary.value_and_gradient(lambda x: function(x, *others), x)
    through_apply = unary.value_and_gradient(lambda x: autograd_function.apply(x, *others), x, grad)
    assert all(map(torch.equal, (y, dx), through_apply))
    if name == "2d":
        x, grad, others = x.unflatten(1, (2, 3)), grad.unflatten(1, (2, 3)), others[2:]
    elif name != "thd":
        others.append(False)
    suffix = "" if name == "angles" else f"_{name}"
    bare = getattr(compiled, f"forward{suffix}")(x.requires_grad_(), *others)
    assert torch.equal(bare, y) and not bare.requires_grad
    assert torch.equal(getattr(compiled, f"backward{suffix}")(grad, *others), dx)


@pytest.mark.parametrize("name", LAYOUTS)
def test_second_derivatives_and_transforms(device, name):
    function, _, oracle, x, others = layout(name, device)
    ours, expected = (lambda x, f=f: f(x, *others) for f in (function, oracle))
    unary.assert_second_derivatives_agree(ours, expected, x)
    got = torch.func.grad(lambda x: ours(x).sum())(x)
    assert_matches(got, unary.value_and_gradient(expected, x.double(), torch.ones_like(x))[1])


def test_tables_get_no_gradient(device):
    function, _, _, x, (angles,) = layout("angles", device)
    function(x.requires_grad_(), angles.requires_grad_()).sum().backward()
    assert angles.grad is None and x.grad is not None


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_autocast_changes_nothing(device, dtype):
    function, _, _, x, others = layout("angles", device, dtype)
    with torch.autocast(device.type, BF16):
        y = function(x, *others)
    assert y.dtype == dtype and torch.equal(y, function(x, *others))


@pytest.mark.parametrize("name", LAYOUTS)
def test_compiles_as_one_graph(name):
    function, autograd_function, _, x, others = layout(name, "cpu")
    transposed = [True] if name == "cached" else []

    def twice(x):
        return autograd_function.apply(function(x, *others, *transposed), *others)

    unary.assert_compiles(twice, x, x[..., :2, :])


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYOUTS)
def test_replays_in_a_graph(kernel_device, name):
    function, _, _, x, others = layout(name, kernel_device)
    unary.assert_replays_in_a_graph(lambda x: function(x, *others), x)


@pytest.mark.gpu
def test_more_than_two_billion_elements(kernel_device):
    x = torch.zeros(2**17 + 1, 4, 32, 128, device=kernel_device, dtype=BF16)
    angles = torch.randn(len(x), 1, 1, 128, device=kernel_device)
    x[-1].normal_()
    y = ops.fused_apply_rotary_pos_emb(x, angles, transpose_output_memory=True)
    assert_matches(y[-1:], by_angles(x[-1:].to(F64), angles[-1:]))
