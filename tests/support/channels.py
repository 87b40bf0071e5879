"""Float64 oracles for batch norm and group norm, and inputs in each arrangement."""

import torch

from support.numerics import F64, assert_matches

EPS = 1e-5


def standardized(x, dims):
    centred = x - x.mean(dims, keepdim=True)
    return centred * (centred.square().mean(dims, keepdim=True) + EPS).rsqrt()


def affine(y, weight, bias):
    y = y.movedim(1, -1)
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).movedim(-1, 1)


def batch_norm_oracle(x, z, weight, bias):
    y = affine(standardized(x, [0, *range(2, x.dim())]), weight, bias)
    return y if z is None else y + z


def group_norm_oracle(x, weight, bias, groups, silu):
    y = affine(standardized(x.reshape(len(x), groups, -1), 2).view(x.shape), weight, bias)
    return y * y.sigmoid() if silu else y


def by_channel(x):
    return x.detach().double().movedim(1, 0).flatten(1)


def channels_last(x):
    """As `torch.channels_last`, for any rank."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def parameters(channels, device, dtype):
    weight = (torch.rand(channels) + 0.5) * torch.randn(channels).sign()
    return weight.to(device, dtype), (torch.randn(channels) / 4).to(device, dtype)


def leaves(tensors, dtype=None):
    return [None if t is None else t.detach().to(dtype).requires_grad_() for t in tensors]


def away_from_the_kink(grad, before_relu):
    """No gradient where rounding could put a value on the other side of zero."""
    return grad * (before_relu.abs() > 0.05)


def check(function, oracle, tensors, relu=False, precision=None, grad_layout=lambda grad: grad):
    """Compare the output and every gradient with the oracle's, and return the output."""
    ours, wide = leaves(tensors), leaves(tensors, F64)
    y, expected = function(*ours), oracle(*wide)
    grad = torch.randn_like(y)
    if relu:
        grad, expected = away_from_the_kink(grad, expected), expected.relu()
    grad = grad_layout(grad)
    untouched = grad.clone()
    y.backward(grad)
    expected.backward(grad.double())
    assert grad.equal(untouched)
    assert y.dtype == tensors[0].dtype
    assert_matches(y, expected, precision)
    for got, want in zip(ours, wide, strict=True):
        if got is not None:
            assert_matches(got.grad, want.grad, precision)
    return y
