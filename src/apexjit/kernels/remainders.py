"""Adam on weights that are kept as a bfloat16 parameter and a 16-bit remainder."""

import triton.language as tl

from apexjit.kernels.optimizers import adam_direction, decayed, load_grads
from apexjit.runtime.chunks import load, locate, scalar, store
from apexjit.runtime.kernel import kernel


@kernel(counters=["step"])
def adam_with_remainders(
    chunks, skip, grads, params, new_params, exp_avgs, exp_avg_sqs, remainders,
    lr, grad_scale, l2, decoupled, step, beta1, gain1, log_beta1, beta2, gain2, log_beta2, eps,
    VECTORIZED: tl.constexpr,
):  # fmt: skip
    tensor, at, mask = locate(chunks, skip, VECTORIZED)
    grad = load_grads(grads, grad_scale, tensor, at, mask, VECTORIZED)
    rounded = load(params, tensor, at, mask, VECTORIZED).to(tl.int32, bitcast=True)
    remainder = load(remainders, tensor, at, mask, VECTORIZED).to(tl.int32)
    # A weight that somebody set to zero would, with a negative remainder, read as NaN.
    bits = rounded + tl.where((rounded << 1) == 0, tl.maximum(remainder, 0), remainder)
    weight = bits.to(tl.float32, bitcast=True)
    m = load(exp_avgs, tensor, at, mask, VECTORIZED)
    v = load(exp_avg_sqs, tensor, at, mask, VECTORIZED)
    m, v, update = adam_direction(
        decayed(grad, weight, l2), m, v,
        step, beta1, gain1, log_beta1, beta2, gain2, log_beta2, eps, False,
    )  # fmt: skip
    weight -= scalar(lr) * decayed(update, weight, decoupled)
    # A GPU's NaN has every low bit set, and would round to zero.
    bits = tl.where(weight == weight, weight.to(tl.int32, bitcast=True), 0x7FC00000)
    rounded = (bits + 0x8000) & -0x10000
    store(new_params, tensor, at, mask, rounded.to(tl.float32, bitcast=True), VECTORIZED)
    store(remainders, tensor, at, mask, bits - rounded, VECTORIZED)
    store(exp_avgs, tensor, at, mask, m, VECTORIZED)
    store(exp_avg_sqs, tensor, at, mask, v, VECTORIZED)
