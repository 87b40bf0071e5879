import pytest
import torch
import torch.nn.functional as F

import focal_loss_cuda
from apex.contrib.focal_loss.focal_loss import FocalLoss, focal_loss
from support import unary
from support.numerics import BF16, F16, F32, F64, FLOATS, assert_matches


def oracle(x, labels, positives, real_classes, alpha, gamma, smoothing=0.0):
    kept = labels != -2
    x = x[kept][:, :real_classes]
    positive = labels[kept][:, None] == torch.arange(real_classes, device=x.device)
    target = torch.full_like(x, smoothing / 2).masked_fill(positive, 1 - smoothing / 2)
    entropy = -target * F.logsigmoid(x) - (1 - target) * F.logsigmoid(-x)
    weight = torch.where(
        positive, alpha * torch.sigmoid(-x) ** gamma, (1 - alpha) * torch.sigmoid(x) ** gamma
    )
    return (weight * entropy).sum() / positives.reshape(())


def batch(device, *shape, dtype=F32):
    x = 3 * torch.randn(shape, device=device, dtype=dtype)
    labels = torch.randint(-3, shape[-1], shape[:-1], device=device)
    return x, labels, torch.tensor([7.0], device=device)


def agrees(x, *others, function=focal_loss, grad=None):
    loss, dx, grad = unary.value_and_gradient(lambda x: function(x, *others), x, grad)
    expected = unary.value_and_gradient(lambda x: oracle(x, *others), x.double(), grad)
    assert (loss.dtype, dx.dtype) == (F32, x.dtype)
    assert_matches(loss, expected[0])
    assert_matches(dx, expected[1], F32 if x.dtype is F64 else None)
    return loss, dx


@pytest.mark.parametrize(
    ("shape", "real_classes", "dtype"),
    [
        *(((2, 9, 16), 13, dtype) for dtype in FLOATS),
        ((40, 1), 1, F32),
        ((5,), 5, F32),
        ((31, 91), 90, F16),
        ((13, 3), 3, F32),
        ((3, 3, 1204), 1203, BF16),
        ((3400, 80), 80, F16),
    ],
    ids=str,
)
def test_any_shape(device, shape, real_classes, dtype):
    agrees(*batch(device, *shape, dtype=dtype), real_classes, 0.25, 2.0)


@pytest.mark.parametrize(
    ("alpha", "gamma", "smoothing"), [(0.5, 0, 0), (0.1, 1.5, 0.2), (1, 0.5, 1)]
)
def test_any_settings(device, alpha, gamma, smoothing):
    agrees(*batch(device, 20, 12), 12, alpha, gamma, smoothing, function=FocalLoss.apply)


def test_ignored_rows_and_padding_classes_may_hold_anything(device):
    x, _, positives = batch(device, 4, 8)
    labels = torch.tensor([-2, -1, 7, 2**32 + 1], device=device)
    x[0], x[:, 6:] = torch.nan, torch.inf
    _, dx = agrees(x, labels, positives, 6, 0.25, 2.0)
    assert not dx[0].any() and not dx[:, 6:].any()


@pytest.mark.parametrize("gamma", [0.0, 2.0])
@pytest.mark.parametrize("logit", [-15.0, -200.0, 200.0])
def test_confident_logits_keep_their_precision(device, logit, gamma):
    x, labels = torch.full((3, 8), logit, device=device), torch.full((3,), -1, device=device)
    others = labels, torch.ones(1, device=device), 8, 0.25, gamma
    got = unary.value_and_gradient(lambda x: focal_loss(x, *others), x)
    expected = unary.value_and_gradient(lambda x: oracle(x, *others), x.double(), got[2])
    torch.testing.assert_close(got, tuple(t.float() for t in expected), rtol=1e-5, atol=1e-37)


def test_a_loss_scale_lifts_gradients_that_float16_could_not_hold(device):
    x, labels = (
        torch.full((2, 8), -8.0, dtype=F16, device=device),
        torch.full((2,), -1, device=device),
    )
    _, dx = agrees(
        x, labels, torch.ones(1, device=device), 8, 0.25, 2.0, grad=torch.tensor(2.0**20)
    )
    assert dx.all()


def test_any_strides_and_int32_labels(device):
    x, labels, positives = batch(device, 6, 5, 12)
    agrees(x.permute(1, 0, 2)[..., 1:9], labels.int().T, positives[0].long(), 8, 0.25, 2.0)


def test_an_empty_batch(device):
    loss, dx = agrees(*batch(device, 0, 8), 8, 0.25, 2.0)
    assert loss == 0 and dx.shape == (0, 8)


def test_wrong_shapes_and_dtypes_raise(device):
    x, labels, positives = batch(device, 4, 8)
    for message, *arguments in [
        ("labels need", x, labels[:3], positives, 8),
        ("int64", x, labels.float(), positives, 8),
        ("floating-point", x.long(), labels, positives, 8),
        ("num_real_classes is 9", x, labels, positives, 9),
        ("Sum it", x, labels, positives.expand(2), 8),
    ]:
        with pytest.raises(RuntimeError, match=message):
            focal_loss(*arguments, 0.25, 2.0)


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_the_compiled_module(device, dtype):
    x, labels, positives = batch(device, 3, 5, 16, dtype=dtype)
    others = labels, positives, 14, 0.25, 2.0, 0.1
    expected, dx, _ = unary.value_and_gradient(
        lambda x: oracle(x, *others), x.double(), torch.ones(())
    )
    loss, derivative = focal_loss_cuda.forward(x.requires_grad_(), *others)
    assert (loss.dtype, derivative.dtype, loss.requires_grad) == (F32, dtype, False)
    assert_matches(loss, expected)
    assert_matches(derivative, dx * 7)
    small = derivative / 64
    for _ in range(2):  # with a factor that float16 cannot hold
        got = focal_loss_cuda.backward(torch.tensor(7e5, device=device), small, positives)
        assert got.dtype == dtype
        assert_matches(got, (derivative / 64).double() * 1e5)


def test_backward_can_run_twice(device):
    x, *others = batch(device, 4, 8)
    loss = focal_loss(x.requires_grad_(), *others, 8, 0.25, 2.0)
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert first.any() and torch.equal(first, second)


def test_second_derivatives_and_transforms(device):
    x, *others = batch(device, 6, 8)
    ours, expected = (lambda x, f=f: f(x, *others, 7, 0.25, 2.0, 0.1) for f in (focal_loss, oracle))
    unary.assert_second_derivatives_agree(ours, expected, x)
    assert_matches(torch.func.grad(ours)(x), torch.func.grad(expected)(x.double()))


def test_autocast_changes_nothing(device):
    with torch.autocast(device.type, BF16):
        agrees(*batch(device, 6, 8, dtype=F16), 8, 0.25, 2.0)


def both_forms(x):
    others = x.detach().argmin(-1) - 2, x.new_ones(1, dtype=F32), 8, 0.25, 2.0
    return focal_loss(x, *others) + FocalLoss.apply(x, *others)


def test_compiles_as_one_graph():
    unary.assert_compiles(both_forms, batch("cpu", 4, 8)[0], batch("cpu", 7, 8)[0])


@pytest.mark.gpu
def test_replays_in_a_graph(kernel_device):
    unary.assert_replays_in_a_graph(both_forms, batch(kernel_device, 10**6, 8)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [80, 91])
def test_more_than_two_billion_logits(kernel_device, classes):
    x = torch.zeros(2**31 // classes + 9, classes, device=kernel_device, dtype=BF16)
    labels = torch.full((len(x),), -2, device=kernel_device)
    x[-8:], labels[-8:], positives = batch(kernel_device, 8, classes, dtype=BF16)
    others = positives, classes, 0.25, 2.0
    loss, dx, grad = unary.value_and_gradient(lambda x: focal_loss(x, labels, *others), x)
    expected, expected_dx = agrees(x[-8:], labels[-8:], *others, grad=grad)
    assert_matches(loss, expected)
    assert torch.equal(dx[-8:], expected_dx)


@pytest.mark.parametrize(("gamma", "smoothing"), [(0, 0), (2, 0), (0.5, 0.2), (0.05, 0.1)])
@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(F32).min])
def test_a_masked_class_adds_nothing(device, mask, gamma, smoothing):
    x, _, positives = batch(device, 4, 8)
    x[:, 7], labels = mask, torch.tensor([-1, 0, 3, 6], device=device)

    def results(classes):
        settings = labels, positives, classes, 0.25, gamma, smoothing
        return unary.value_and_gradient(lambda x: focal_loss(x, *settings), x, positives[0])[:2]

    torch.testing.assert_close(results(8), results(7))
