"""Scaling, weighted sums and norms over lists of tensors."""

import triton.language as tl

from apexjit.runtime.chunks import (
    largest,
    load,
    locate,
    not_finite,
    raise_flag,
    report,
    scalar,
    store,
)
from apexjit.runtime.kernel import kernel


@kernel
def scale(chunks, skip, sources, targets, factor, found_inf, VECTORIZED: tl.constexpr):
    tensor, at, mask = locate(chunks, skip, VECTORIZED)
    x = load(sources, tensor, at, mask, VECTORIZED)
    store(targets, tensor, at, mask, x * scalar(factor), VECTORIZED)
    raise_flag(found_inf, not_finite(x))


@kernel
def axpby(
    chunks, skip, xs, ys, targets, a, b, found_inf,
    VECTORIZED: tl.constexpr, CHECK_X: tl.constexpr, CHECK_Y: tl.constexpr,
):  # fmt: skip
    tensor, at, mask = locate(chunks, skip, VECTORIZED)
    x = load(xs, tensor, at, mask, VECTORIZED)
    y = load(ys, tensor, at, mask, VECTORIZED)
    store(targets, tensor, at, mask, scalar(a) * x + scalar(b) * y, VECTORIZED)
    raise_flag(found_inf, (not_finite(x) & CHECK_X) | (not_finite(y) & CHECK_Y))


@kernel
def clip(chunks, skip, tensors, norm, max_norm, VECTORIZED: tl.constexpr):
    factor = scalar(max_norm) / (scalar(norm) + 1e-6)
    if (factor < 1) | (factor != factor):
        tensor, at, mask = locate(chunks, skip, VECTORIZED)
        x = load(tensors, tensor, at, mask, VECTORIZED)
        store(tensors, tensor, at, mask, x * factor, VECTORIZED)


@kernel
def magnitudes(
    chunks, skip, tensors, factor, found_inf, partials, VECTORIZED: tl.constexpr, MAX: tl.constexpr
):
    tensor, at, mask = locate(chunks, skip, VECTORIZED)
    x = load(tensors, tensor, at, mask, VECTORIZED)
    if factor is not None:
        x = tl.where(mask, x * scalar(factor), 0.0)
    share = largest(tl.abs(x)) if MAX else tl.sum(x * x)
    report(partials, 0, share)
    if found_inf is not None:  # noqa: SIM102  (as in `raise_flag`, without its reduction)
        if not_finite(share):
            tl.store(found_inf, 1)
