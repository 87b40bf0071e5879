import copy
import pickle

import pytest
import torch

import generic_scaled_masked_softmax_cuda
import scaled_masked_softmax_cuda
import scaled_softmax_cuda
import scaled_upper_triang_masked_softmax_cuda
from apex.transformer import enums
from apex.transformer.enums import AttnMaskType
from apex.transformer.functional import fused_softmax as ops
from support import unary
from support.numerics import BF16, F16, F32, F64, FLOATS, assert_matches

SCALE = 0.7


def oracle(x, mask=None, causal=False, scale=SCALE):
    scores = x.double() * scale
    if causal:
        queries, keys = x.shape[-2:]
        position = torch.arange(keys, device=x.device)
        scores = scores.masked_fill(position > position[keys - queries :, None], -torch.inf)
    if mask is None:
        return scores.softmax(-1)
    hidden = mask.bool()
    return scores.masked_fill(hidden, -10000).softmax(-1) * ~hidden.all(-1, keepdim=True)


def masked(x, mask):
    return ops.scaled_masked_softmax(x, mask, SCALE)


def causal(x):
    return ops.scaled_upper_triang_masked_softmax(x, None, SCALE)


def random_mask(device, *shape):
    return torch.rand(shape, device=device) < 0.3


def check(function, x, **form):
    """Backward starts from the rounded output, and so does its oracle."""
    y, dx, grad = unary.value_and_gradient(function, x)
    assert y.dtype == dx.dtype == x.dtype
    assert_matches(y, oracle(x, **form))
    y64, grad = y.double(), grad.double()
    assert_matches(dx, SCALE * y64 * (grad - (grad * y64).sum(-1, keepdim=True)))
    return y, dx


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *(((2, 3, 5, 72), dtype) for dtype in FLOATS),
        ((1, 1, 1, 1), F32),
        ((3, 2, 1, 7), F16),
        ((2, 1, 3, 1001), BF16),
        ((1, 2, 1, 8192), F16),
        ((1, 1, 2, 20001), F32),
        ((1, 1, 2, 40000), BF16),
    ],
    ids=str,
)
def test_plain_and_masked_at_any_length(device, shape, dtype):
    x = 3 * torch.randn(shape, device=device, dtype=dtype)
    mask = random_mask(device, shape[0], 1, *shape[2:])
    check(lambda x: masked(x, None), x)
    check(lambda x: masked(x, mask), x, mask=mask)


@pytest.mark.parametrize(
    ("length", "dtype"), [(1, F32), (13, F16), (40, BF16), (64, F32), (9, F64)]
)
def test_causal_is_exactly_zero_above_the_diagonal(device, length, dtype):
    y, dx = check(
        causal, torch.randn(1, 3, length, length, device=device, dtype=dtype), causal=True
    )
    assert not y.triu(1).any() and not dx.triu(1).any()


@pytest.mark.gpu
@pytest.mark.parametrize("length", [2048, 4099, 32776])
def test_long_causal_rows(kernel_device, length):
    x = torch.randn(1, 1, length, length, device=kernel_device, dtype=BF16, requires_grad=True)
    y = causal(x)
    y.backward(x.detach())
    for row in 0, 9, length // 2, length - 1:
        scores, got, dx = x[0, 0, row].double(), y[0, 0, row], x.grad[0, 0, row]
        assert_matches(got[: row + 1], oracle(scores[: row + 1]))
        assert_matches(dx, SCALE * got.double() * (scores - got.double() @ scores))
        assert not got[row + 1 :].any()


def test_causal_ignores_whatever_lies_above_the_diagonal(device):
    x, grad = torch.randn(2, 1, 1, 24, 24, device=device)
    poison = torch.full_like(x, torch.nan).triu(1)
    clean = unary.value_and_gradient(causal, x, grad)[:2]
    assert all(map(torch.equal, clean, unary.value_and_gradient(causal, x + poison, grad + poison)))


def test_hidden_scores_of_a_large_input_may_be_anything(real_device):
    x, grad = torch.randn(2, 1, 2, 100, 100, device=real_device)
    future = torch.ones(100, 100, dtype=torch.bool, device=real_device).triu(1)
    poison = torch.tensor([torch.nan, torch.inf], device=real_device)[:, None, None]
    dirty = torch.where(future, poison, x)
    assert_matches(masked(dirty, 7 * future.byte()), oracle(x, future))
    clean = check(causal, x, causal=True)[0], unary.value_and_gradient(causal, x, grad)[1]
    got = unary.value_and_gradient(causal, dirty, torch.where(future, poison, grad))
    assert all(map(torch.equal, clean, got))


def test_causal_stays_zero_above_the_diagonal_after_an_overflow(device):
    x, grad = torch.randn(2, 1, 1, 24, 24, device=device)
    x[..., 3, 1] = grad[..., 5, 2] = torch.inf
    y, dx, _ = unary.value_and_gradient(causal, x, grad)
    assert not y[..., 3, :].isfinite().all() and not dx[..., 5, :].isfinite().all()
    assert not y.triu(1).any() and not dx.triu(1).any()


@pytest.mark.parametrize(
    "shape", [(1, 1, 4, 24), (2, 1, 1, 24), (2, 3, 4, 24), (1, 3, 1, 24), (4, 24)], ids=str
)
def test_masks_broadcast(device, shape):
    mask = random_mask(device, *shape).to(torch.uint8)
    x = torch.randn(2, 3, 4, 24, device=device)
    unary.assert_agrees(lambda x: masked(x, mask), lambda x: oracle(x, mask), x)


@pytest.mark.parametrize("keys", [32, 33000])
def test_only_the_mask_decides_that_a_row_is_empty(device, keys):
    x = torch.full((1, 1, 3, keys), -30000.0, device=device)
    x[..., 2, :-1] = -torch.inf
    mask = torch.zeros_like(x, dtype=torch.bool)
    mask[..., 0, :] = True
    y, dx, _ = unary.value_and_gradient(lambda x: masked(x, mask), x)
    assert not y[..., 0, :].any() and not dx[..., 0, :].any()
    assert_matches(y[0, 0, 1], torch.full((keys,), 1 / keys))
    assert y[0, 0, 2, -1] == 1


def test_the_scale_is_not_rounded_to_the_scores_dtype(device):
    x = torch.tensor([[[[200.0, 0.0]]]], dtype=BF16, device=device)
    y = ops.scaled_masked_softmax(x, None, 0.1004)
    assert y[0, 0, 0, 1].item() == pytest.approx(
        oracle(x, scale=0.1004)[0, 0, 0, 1].item(), 0.01, 0
    )


def test_any_strides(device):
    x = torch.randn(2, 16, 2, 33, device=device)[..., 1::2].permute(0, 2, 3, 1)
    grad = torch.randn(16, device=device).expand_as(x)
    for mask in (
        random_mask(device, 2, 1, 16, 16).mT,
        random_mask(device, 2, 1, 20, 19)[..., 4:, 3:],
    ):
        unary.assert_agrees(lambda x, m=mask: masked(x, m), lambda x, m=mask: oracle(x, m), x, grad)
    y, _ = unary.assert_agrees(causal, lambda x: oracle(x, causal=True), x, grad)
    assert y.is_contiguous()


@pytest.mark.parametrize("shape", [(0, 2, 4, 4), (2, 2, 0, 0)])
def test_empty_scores(device, shape):
    x, mask = torch.empty(shape, device=device), random_mask(device, shape[0], 1, *shape[2:])
    for function in causal, lambda x: masked(x, mask):
        y, dx, _ = unary.value_and_gradient(function, x)
        assert y.shape == dx.shape == shape


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.zeros(2, 1, 4, 8), "bool or uint8"),
        (torch.zeros(2, 1, 4, 8, dtype=torch.int64), "bool or uint8"),
        *(
            (torch.zeros(shape, dtype=torch.bool), "does not fit")
            for shape in [(3, 1, 4, 8), (2, 1, 2, 8), (2, 1, 4, 7), (2, 1, 4, 1), (2, 4, 8)]
        ),
    ],
)
def test_wrong_masks_raise(device, mask, message):
    with pytest.raises(RuntimeError, match=message):
        masked(torch.zeros(2, 2, 4, 8, device=device), mask.to(device))


def test_wrong_scores_and_gradients_raise(device):
    x = torch.zeros(2, 2, 4, 8, device=device)
    with pytest.raises(AssertionError, match="square"):
        causal(x)
    with pytest.raises(RuntimeError, match="as many queries as keys"):
        scaled_upper_triang_masked_softmax_cuda.forward(x[0], 1.0)
    with pytest.raises(RuntimeError, match="floating-point"):
        masked(x.long(), None)
    with pytest.raises(RuntimeError, match="gradient"):
        scaled_softmax_cuda.backward(x[:1], x, 1.0)


def test_second_derivatives(device):
    x, mask = torch.randn(1, 2, 6, 6, device=device), random_mask(device, 1, 1, 6, 6)
    unary.assert_second_derivatives_agree(causal, lambda x: oracle(x, causal=True), x)
    unary.assert_second_derivatives_agree(lambda x: masked(x, mask), lambda x: oracle(x, mask), x)


@pytest.mark.filterwarnings("error::UserWarning")
def test_function_transforms(device):
    x = torch.randn(2, 1, 1, 5, 5, device=device)
    got = torch.vmap(torch.func.jacrev(causal))(x)
    assert_matches(got, torch.vmap(torch.func.jacrev(lambda x: oracle(x, causal=True)))(x))


def test_autocast_casts_the_scores(device):
    x = torch.randn(1, 1, 8, 8, device=device, requires_grad=True)
    with torch.autocast(device.type, BF16):
        results = causal(x), masked(x, random_mask(device, 1, 1, 8, 8))
    assert [y.dtype for y in results] == [BF16, BF16]
    assert_matches(results[0], oracle(x.to(BF16), causal=True))


def test_functions_and_compiled_modules(device):
    x, mask = torch.randn(2, 2, 12, 12, device=device, dtype=F16), random_mask(device, 2, 1, 12, 12)
    for function, module, scores, masks, form in [
        (ops.ScaledSoftmax, scaled_softmax_cuda, x, [], {}),
        (ops.ScaledMaskedSoftmax, scaled_masked_softmax_cuda, x, [mask], {"mask": mask}),
        (
            ops.GenericScaledMaskedSoftmax,
            generic_scaled_masked_softmax_cuda,
            x,
            [mask],
            {"mask": mask},
        ),
        (
            ops.ScaledUpperTriangMaskedSoftmax,
            scaled_upper_triang_masked_softmax_cuda,
            x[0],
            [],
            {"causal": True},
        ),
    ]:
        check(lambda x, f=function, m=masks: f.apply(x, *m, SCALE), scores, **form)
        y, dx, grad = unary.value_and_gradient(
            lambda x, f=function, m=masks: f.apply(x, *m, SCALE), scores
        )
        scale = torch.tensor([SCALE], dtype=F64)[0]  # as Megatron passes it
        bare = module.forward(scores.detach().requires_grad_(), *masks, scale)
        assert torch.equal(bare, y) and not bare.requires_grad
        assert torch.equal(module.backward(grad, y, scale), dx)


@pytest.mark.parametrize(
    ("keys", "rows"), [(1, 256), (3, 64), (16, 16), (17, 8), (128, 8), (129, 4), (20000, 4)]
)
def test_batch_per_block(keys, rows):
    assert scaled_masked_softmax_cuda.get_batch_per_block(8, keys, 2, 2) == rows
    assert ops.FusedScaleMaskSoftmax.get_batch_per_block(8, keys, 2, 2) == rows


def fill(scores, mask):
    return scores.masked_fill(mask, -10000.0)


def layer(kind=AttnMaskType.padding, fusion=True):
    return ops.FusedScaleMaskSoftmax(True, False, kind, fusion, fill, True, SCALE)


@pytest.mark.parametrize(
    ("kind", "shape", "available"),
    [
        ("padding", (2, 2, 8, 32), True),
        ("padding", (2, 2, 4, 32), False),
        ("padding", (2, 2, 4, 8192), True),
        ("padding", (2, 2, 8, 16), False),
        ("padding", (2, 2, 8, 34), False),
        ("padding", (1, 2, 8, 32), False),
        ("causal", (2, 4, 32, 32), True),
        ("causal", (2, 2, 32, 32), False),
    ],
)
def test_the_layer_fuses_the_shapes_that_apex_does(kind, shape, available):
    assert layer(AttnMaskType[kind]).is_kernel_available(None, *shape) is available
    assert not layer(AttnMaskType[kind], fusion=False).is_kernel_available(None, *shape)


@pytest.mark.parametrize("shape", [(2, 4, 32, 32), (1, 1, 7, 7), (2, 4, 8, 32), (1, 2, 1, 9)])
@pytest.mark.parametrize("fusion", [True, False])
def test_a_causal_layer_is_causal_on_every_path(real_device, shape, fusion):
    x = torch.randn(shape, device=real_device, dtype=F16)
    for mask in None, torch.zeros_like(x[:, :1], dtype=torch.bool):
        assert_matches(layer(AttnMaskType.causal, fusion)(x, mask), oracle(x, causal=True))


def test_only_the_fused_causal_layer_ignores_its_mask(real_device):
    x = torch.randn(2, 4, 32, 32, device=real_device, dtype=F16)
    mask = random_mask(real_device, 2, 1, 32, 32).tril(-1)
    assert_matches(layer(AttnMaskType.causal)(x, mask), oracle(x, causal=True))
    assert_matches(layer(AttnMaskType.causal, False)(x, mask), oracle(x, mask, causal=True))


def test_an_empty_row_is_zero_when_fused_and_up_to_mask_func_otherwise(real_device):
    x = torch.randn(2, 2, 8, 32, device=real_device, dtype=F16)
    mask = torch.ones_like(x[:, :1], dtype=torch.bool)
    assert not layer()(x, mask).any()
    assert torch.equal(layer(fusion=False)(x, mask), torch.full_like(x, 1 / 32))


@pytest.mark.parametrize("fusion", [True, False])
def test_the_generic_layer_takes_any_shape(real_device, fusion):
    x, mask = (
        torch.randn(1, 3, 5, 11, device=real_device, dtype=BF16),
        random_mask(real_device, 1, 1, 5, 11),
    )
    generic = ops.GenericFusedScaleMaskSoftmax(False, True, fusion, fill, True, SCALE)
    assert generic.is_kernel_available(mask, *x.shape) is fusion
    assert_matches(generic(x, mask), oracle(x, mask))
    assert_matches(ops.generic_scaled_masked_softmax(x, mask, SCALE), oracle(x, mask))


def test_wrong_layer_settings_raise():
    with pytest.raises(RuntimeError, match="both"):
        ops.FusedScaleMaskSoftmax(True, True, AttnMaskType.padding, True, fill, True, None)
    with pytest.raises(RuntimeError, match="softmax_in_fp32"):
        ops.FusedScaleMaskSoftmax(True, False, AttnMaskType.padding, True, fill, False, 2.0)
    with pytest.raises(ValueError, match="'causal'"):
        layer("causal")
    with pytest.raises(RuntimeError, match="5 queries but only 3 keys"):
        layer(AttnMaskType.causal)(torch.zeros(1, 1, 5, 3), None)


def test_enums_keep_their_values_and_layers_copy():
    assert [(member.name, member.value) for member in enums.ModelType] == [
        ("encoder_or_decoder", 1),
        ("encoder_and_decoder", 2),
    ]
    assert (enums.LayerType(2).name, enums.AttnType(2).name) == ("decoder", "cross_attn")
    assert pickle.loads(pickle.dumps(AttnMaskType(2))) is AttnMaskType.causal
    assert copy.deepcopy(layer()).attn_mask_type is AttnMaskType(1)


def every_form(x):
    mask = x.detach()[:, :1] > 1
    plain = ops.ScaledSoftmax.apply(x, SCALE)
    return layer_under_test(x, mask) + causal(x) + plain


layer_under_test = layer()


def test_compiles_as_one_graph():
    inputs = (torch.randn(2, 2, n, n, dtype=F16) for n in (24, 32))
    unary.assert_compiles(every_form, *inputs)


@pytest.mark.gpu
def test_replays_in_a_graph(kernel_device):
    unary.assert_replays_in_a_graph(every_form, torch.randn(2, 2, 256, 256, dtype=F16).cuda())


@pytest.mark.gpu
def test_more_than_two_billion_scores(kernel_device):
    x = torch.zeros(2**13 + 1, 1, 512, 512, device=kernel_device, dtype=BF16)
    x[-1].normal_()
    mask = x > 1
    for function, last in [
        (causal, causal),
        (lambda x: masked(x, mask), lambda x: masked(x, mask[-1:])),
    ]:
        y = function(x.requires_grad_())
        (dx,) = torch.autograd.grad(y, x, x)
        expected = unary.value_and_gradient(last, x[-1:], x[-1:].detach())
        assert torch.equal(y[-1:], expected[0]) and torch.equal(dx[-1:], expected[1])
        del y, dx
