import pytest
import torch
import torch.nn.functional as F

import xentropy_cuda
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from support import unary
from support.numerics import BF16, F16, F32, F64, FLOATS, assert_matches

loss = SoftmaxCrossEntropyLoss.apply


def oracle(x, labels, smoothing=0.0, padding=0):
    return F.cross_entropy(
        x, labels.long(), reduction="none", ignore_index=padding, label_smoothing=smoothing
    )


def agrees(x, *others, grad=None):
    return unary.assert_agrees(lambda x: loss(x, *others), lambda x: oracle(x, *others), x, grad)


def batch(device, rows, classes, dtype=F32):
    x = 3 * torch.randn(rows, classes, device=device, dtype=dtype)
    return x, torch.randint(classes, (rows,), device=device)


@pytest.mark.parametrize(
    ("rows", "classes", "dtype"),
    [
        *((7, 37, dtype) for dtype in FLOATS),
        (3, 1, F32),
        (300, 10, F32),
        (5, 1000, BF16),
        (3, 4096, F16),
        (4, 9001, F32),
        (2, 50257, F16),
    ],
    ids=str,
)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_any_number_of_classes(device, rows, classes, dtype, smoothing):
    x, labels = batch(device, rows, classes, dtype)
    labels[1] = -100
    losses, dx = agrees(x, labels, smoothing, -100)
    assert losses.dtype == (F64 if dtype is F64 else F32)
    assert losses[1] == 0 and not dx[1].any()


@pytest.mark.parametrize("smoothing", [-0.25, 1.5])
def test_smoothing_beyond_what_torch_takes_follows_the_formula(device, smoothing):
    x, labels = batch(device, 7, 37)

    def formula(x):
        return torch.lerp(oracle(x, labels, 0.0, -1), oracle(x, labels, 1.0, -1), smoothing)

    unary.assert_agrees(lambda x: loss(x, labels, smoothing, -1), formula, x)


@pytest.mark.parametrize("label", [0, 7, 14, 290, 300])
def test_labels_and_peaks_at_the_unaligned_edges_of_rows(device, label):
    x, _ = batch(device, 17, 301, F16)
    x[:, 300 - label] = 12
    agrees(x, torch.full((17,), label, device=device), 0.1, -1)


def test_class_zero_is_padding_by_default_whatever_its_row_holds(device):
    x, _ = batch(device, 3, 20)
    x[1] = torch.nan
    labels = torch.tensor([4, 0, 19], device=device)
    losses, dx, _ = unary.value_and_gradient(lambda x: loss(x, labels), x)
    assert losses[1] == 0 and not dx[1].any()
    assert_matches(losses[::2], oracle(x[::2].double(), labels[::2]))


@pytest.mark.parametrize("classes", [12, 9001])
def test_logits_of_minus_infinity(device, classes):
    x, _ = batch(device, 2, classes)
    x[:, :-3] = -torch.inf
    losses, _ = agrees(x, torch.full((2,), classes - 1, device=device))
    assert losses.isfinite().all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_overflow_reaches_the_loss_and_the_gradient(device, value):
    x, _ = batch(device, 1, 5000, F16)
    x[0, 4500] = value
    losses, dx, _ = unary.value_and_gradient(lambda x: loss(x, x.new_ones(1).long()), x)
    assert not losses.isfinite().any() and not dx.isfinite().all()


@pytest.mark.parametrize("offset", [1e4, -1e9])
def test_large_logits_lose_no_precision(device, offset):
    x, labels = batch(device, 4, 50)
    agrees(x + offset, labels, 0.0, -1)


def test_any_strides_and_int32_labels(device):
    x, labels = batch(device, 6, 400, F16)
    labels = (labels % 300).int().repeat_interleave(2)[::2]
    for view in x.T.contiguous().T, x[:, :333], x.flatten()[1:1807].view(6, 301):
        agrees(view, labels, 0.1, 5, grad=torch.randn(1, device=device).expand(6))


def test_an_empty_batch(device):
    losses, dx = agrees(*batch(device, 0, 10))
    assert (losses.shape, dx.shape) == ((0,), (0, 10))


@pytest.mark.parametrize("label", [-100, 10, 2**32 + 1])
def test_an_unknown_label_raises_on_the_host_and_gives_nan_on_a_gpu(device, label):
    x, labels = batch(device, 2, 10)[0], torch.tensor([3, label], device=device)
    if device.type == "cpu":
        with pytest.raises(IndexError, match=f"Label {label} .* padding_idx"):
            loss(x, labels)
    else:
        losses, dx, _ = unary.value_and_gradient(lambda x: loss(x, labels), x)
        assert losses.isnan().tolist() == dx.isnan().all(1).tolist() == [False, True]


def test_wrong_shapes_and_dtypes_raise(device):
    x, labels = batch(device, 4, 10)
    for message, *arguments in [
        ("Flatten", x[None], labels),
        ("shape", x, labels[:3]),
        ("shape", x[:, :0], labels),
        ("int64", x, labels.float()),
        ("floating-point", x.long(), labels),
    ]:
        with pytest.raises(RuntimeError, match=message):
            loss(*arguments)
    with pytest.raises(RuntimeError, match="each of 4 rows"):
        xentropy_cuda.backward(x[:3, 0], x, x[:, 0], labels, 0.0)


@pytest.mark.parametrize(("dtype", "half_to_float"), [(F32, False), (F16, False), (BF16, True)])
def test_the_compiled_module(device, dtype, half_to_float):
    x, _ = batch(device, 5, 301, dtype)
    labels = torch.tensor([0, 300, -100, 301, 2**32 + 1], device=device)
    known = labels.where(labels < 301, -100)
    expected, dx, grad = unary.value_and_gradient(lambda x: oracle(x, known, 0.1, -100), x.double())
    losses, log_sum_exp = xentropy_cuda.forward(x.requires_grad_(), labels, 0.1, half_to_float)
    assert losses.dtype == log_sum_exp.dtype == F32 and not losses.requires_grad
    assert_matches(losses, expected)
    assert_matches(log_sum_exp, x.double().logsumexp(1))
    got = xentropy_cuda.backward(grad.float(), x, log_sum_exp, labels, 0.1)
    assert got.dtype == dtype
    assert_matches(got, dx)
    assert isinstance(xentropy_cuda.__version__, str)


def test_second_derivatives(device):
    x, labels = batch(device, 5, 9)
    labels[0] = 0
    unary.assert_second_derivatives_agree(
        lambda x: loss(x, labels, 0.1), lambda x: oracle(x, labels, 0.1), x
    )


def test_autocast_changes_nothing(device):
    x, labels = batch(device, 5, 9, F16)
    with torch.autocast(device.type, BF16):
        losses, _ = agrees(x, labels)
    assert losses.dtype == F32


def mean_loss(x):
    labels = x.detach().argmin(1)
    return loss(x, labels, 0.1, 0, True).mean() + loss(x, labels).sum()


def test_compiles_as_one_graph():
    unary.assert_compiles(mean_loss, batch("cpu", 4, 30)[0], batch("cpu", 7, 33)[0])


@pytest.mark.compiler
def test_compiles_with_inductor(real_device):
    unary.assert_compiles(mean_loss, batch(real_device, 4, 30)[0], backend="inductor")


@pytest.mark.gpu
def test_replays_in_a_graph(kernel_device):
    unary.assert_replays_in_a_graph(mean_loss, batch(kernel_device, 64, 50257, F16)[0])


@pytest.mark.gpu
def test_more_than_two_billion_logits(kernel_device):
    x = torch.zeros(2**32 // 50257 + 3, 50257, device=kernel_device, dtype=BF16)
    x[-2:].normal_()
    labels = torch.full((len(x),), 50256, device=kernel_device)
    losses, dx, grad = unary.value_and_gradient(lambda x: loss(x, labels, 0.1), x)
    expected = unary.value_and_gradient(
        lambda x: oracle(x, labels[-2:], 0.1), x[-2:].double(), grad[-2:]
    )
    assert_matches(losses[-2:], expected[0])
    assert_matches(dx[-2:], expected[1])
