import pytest
import torch

import syncbn
from support.channels import EPS, batch_norm_oracle, by_channel, leaves, parameters
from support.numerics import BF16, F16, F32, F64, assert_matches


@pytest.mark.parametrize("suffix", ["", "_c_last"])
@pytest.mark.parametrize(
    ("dtype", "affine"), [(F32, False), (F16, True), (BF16, True), (F64, True)]
)
def test_the_passes_of_two_ranks_add_up_to_batch_norm(device, suffix, dtype, affine):
    def call(name, *args):
        """Takes and returns activations with their channels in dimension 1."""
        axis = -1 if suffix else 1
        args = [a.movedim(1, axis).contiguous() if getattr(a, "ndim", 0) == 3 else a for a in args]
        result = getattr(syncbn, name + suffix)(*args)
        return result if isinstance(result, list) else result.movedim(axis, 1)

    wide_dtype = F64 if dtype is F64 else F32
    x, dy = torch.randn(2, 5, 12, 4, device=device, dtype=dtype) + 1
    weight, bias = parameters(12, device, wide_dtype) if affine else (None, None)
    wide = leaves([x, None, weight, bias], F64)
    expected = batch_norm_oracle(*wide)
    expected.backward(dy.double())
    xs, dys = x.split([3, 2]), dy.split([3, 2])
    counts = torch.tensor([12, 8], dtype=torch.int32, device=device)

    means, variances = map(
        torch.stack, zip(*(call("welford_mean_var", x) for x in xs), strict=True)
    )
    assert means.dtype == variances.dtype == wide_dtype
    assert_matches(means[0], by_channel(xs[0]).mean(1))
    assert_matches(variances[0], by_channel(xs[0]).var(1, correction=0))
    mean, unbiased, invstd = syncbn.welford_parallel(means, variances, counts, EPS)
    assert_matches(mean, by_channel(x).mean(1))
    assert_matches(unbiased, by_channel(x).var(1))
    assert_matches(invstd, (by_channel(x).var(1, correction=0) + EPS).rsqrt())

    inputs = (
        (x, None, mean, invstd, weight, bias, False) if suffix else (x, mean, invstd, weight, bias)
    )
    y = call("batchnorm_forward", *inputs)
    assert y.dtype == dtype
    assert_matches(y, expected)

    shares = [call("reduce_bn", *pair, mean, invstd, weight) for pair in zip(dys, xs, strict=True)]
    total, along, dweight, dbias = map(torch.add, *shares)
    assert_matches(total, by_channel(dy).sum(1))
    assert_matches(along, (by_channel(dy) * (by_channel(x) - mean[:, None])).sum(1))
    if affine:
        assert_matches(dweight, wide[2].grad)
        assert_matches(dbias, wide[3].grad)
    else:
        assert dweight.shape == dbias.shape == (0,)
    dx = call("batchnorm_backward", dys[1], xs[1], mean, invstd, weight, total, along, counts)
    assert_matches(dx, wide[0].grad[3:])


@pytest.mark.parametrize("residual", [False, True])
def test_fused_relu(device, residual):
    x, z, dy = torch.randn(3, 9, 12, device=device)
    z = z.t().contiguous().t() if residual else None
    settings = *parameters(12, device, F32), *parameters(12, device, F32)
    mean, invstd, weight, bias = settings
    y = (x.double() - mean) * invstd * weight + bias + (z if residual else 0)
    assert_matches(syncbn.batchnorm_forward_c_last(x, z, *settings, True), y.relu())
    assert syncbn.relu_bw_c_last(dy, x, z, *settings).equal(dy * (y > 0))


def test_counts_are_exact_and_an_empty_rank_is_ignored(device):
    counts = torch.tensor([2**31 - 1, 2**31 - 2, 0], dtype=torch.int32, device=device)
    means = torch.tensor([[1.0], [-1.0], [torch.nan]], device=device)
    mean, unbiased, _ = syncbn.welford_parallel(means, means.abs(), counts, EPS)
    assert mean.item() == pytest.approx(1 / (2**32 - 3), rel=1e-5, abs=0)
    assert unbiased.item() == 2

    x, one = torch.ones(2, 1, device=device), torch.ones(1, device=device)
    dx = syncbn.batchnorm_backward(x, x, one, one, None, one * 2**31, one, counts)
    assert_matches(dx, x / 2)


def test_wrong_shapes_raise(device):
    x, five = torch.ones(2, 5, 3, device=device), torch.ones(5, device=device)
    with pytest.raises(RuntimeError, match="has 3 channels"):
        syncbn.batchnorm_forward_c_last(x, None, five, five, None, None, False)
    with pytest.raises(RuntimeError, match="gradient must be"):
        syncbn.reduce_bn(x[:1], x, five, five, None)
    with pytest.raises(RuntimeError, match=r"\[ranks\]"):
        syncbn.welford_parallel(x[0], x[0], five[:2], EPS)
