"""The optimizers' formulas. Each kernel is one pass over its tensors."""

import triton
import triton.language as tl

from apexjit.runtime.chunks import load, locate, report, scalar, store
from apexjit.runtime.kernel import kernel


@triton.jit
def load_grads(grads, grad_scale, tensor, at, mask, VECTORIZED: tl.constexpr):
    grad = load(grads, tensor, at, mask, VECTORIZED)
    if grad_scale is not None:
        grad *= scalar(grad_scale)
    return grad


@triton.jit
def as_stored(values, table):
    """The values as they would read back from this table's tensors."""
    return values.to(table.dtype.element_ty).to(tl.float32)


@triton.jit
def load_weights(params, masters, tensor, at, mask, VECTORIZED: tl.constexpr, ADOPT: tl.constexpr):
    if masters is None:
        weight = load(params, tensor, at, mask, VECTORIZED)
    else:
        weight = load(masters, tensor, at, mask, VECTORIZED)
        if ADOPT:
            param = load(params, tensor, at, mask, VECTORIZED)
            weight = tl.where(as_stored(weight, params) == param, weight, param)
    return weight


@triton.jit
def store_weights(params, masters, tensor, at, mask, weight, VECTORIZED: tl.constexpr):
    store(params, tensor, at, mask, weight, VECTORIZED)
    if masters is not None:
        store(masters, tensor, at, mask, weight, VECTORIZED)


@triton.jit
def decayed(values, weight, decay):
    return tl.where(decay != 0, values + decay * weight, values)  # a weight may be infinite


@triton.jit
def correction(log_beta, step):
    """1 - beta^step. Near beta^step = 1 the subtraction would cancel, so a series takes over."""
    x = log_beta * scalar(step)
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    return tl.where(log_beta == -float("inf"), 1.0, tl.where(x > -0.25, series, 1 - tl.exp(x)))


@triton.jit
def scramble(bits):
    """MurmurHash3's finalizer, on int32."""
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * -2048144789
    bits = (bits ^ ((bits >> 13) & 0x7FFFF)) * -1028477387
    return bits ^ ((bits >> 16) & 0xFFFF)


@triton.jit
def random_bits(key, step, at):
    """The bits for stochastic rounding, as `apexjit.ops.optimizers.rounding` defines them."""
    salt = scramble(scramble(key.to(tl.int32)) + scalar(step, tl.int32))
    return scramble(at.to(tl.int32) * -1640531535 + salt)


@triton.jit
def rounded(values, bits, table):
    """If the table holds bfloat16, round up or down as the low 16 bits decide."""
    if table.dtype.element_ty == tl.bfloat16:
        word = (values.to(tl.int32, bitcast=True) + (bits & 0xFFFF)) & -0x10000
        values = tl.where(values == values, word.to(tl.float32, bitcast=True), values)
    return values


@triton.jit
def adam_direction(
    grad, m, v, step, beta1, gain1, log_beta1, beta2, gain2, log_beta2, eps,
    EPS_INSIDE: tl.constexpr,
):  # fmt: skip
    """The new moments, and the update that they call for."""
    m = beta1 * m + gain1 * grad
    v = beta2 * v + gain2 * grad * grad
    variance = v * (1 / correction(log_beta2, step))
    spread = tl.sqrt(variance + eps) if EPS_INSIDE else tl.sqrt(variance) + eps
    return m, v, m * (1 / correction(log_beta1, step)) / spread


@kernel(counters=["step"])
def adam(
    chunks, skip, grads, params, masters, exp_avgs, exp_avg_sqs, scaled_grads,
    lr, grad_scale, l2, decoupled, step, beta1, gain1, log_beta1, beta2, gain2, log_beta2, eps,
    rounding_keys,
    VECTORIZED: tl.constexpr, ADOPT: tl.constexpr, EPS_INSIDE: tl.constexpr,
):  # fmt: skip
    tensor, at, mask = locate(chunks, skip, VECTORIZED)
    grad = load_grads(grads, grad_scale, tensor, at, mask, VECTORIZED)
    weight = load_weights(params, masters, tensor, at, mask, VECTORIZED, ADOPT)
    m = load(exp_avgs, tensor, at, mask, VECTORIZED)
    v = load(exp_avg_sqs, tensor, at, mask, VECTORIZED)
    m, v, update = adam_direction(
        decayed(grad, weight, l2), m, v,
        step, beta1, gain1, log_beta1, beta2, gain2, log_beta2, eps, EPS_INSIDE,
    )  # fmt: skip
    weight -= scalar(lr) * decayed(update, weight, decoupled)
    if rounding_keys is not None:
        bits = random_bits(tl.load(rounding_keys + tensor), step, at)
        m, v = rounded(m, bits, exp_avgs), rounded(v, bits >> 16, exp_avg_sqs)
        if masters is None:
            weight = rounded(weight, scramble(bits), params)
    store_weights(params, masters, tensor, at, mask, weight, VECTORIZED)
    store(exp_avgs, tensor, at, mask, m, VECTORIZED)
    store(exp_avg_sqs, tensor, at, mask, v, VECTORIZED)
    if scaled_grads is not None:
        store(scaled_grads, tensor, at, mask, grad, VECTORIZED)


@kernel(counters=["step", "decays"])
def lamb_propose(
    chunks, skip, grads, params, masters, exp_avgs, exp_avg_sqs, updates,
    grad_scale, grad_norm, max_norm, l2, decoupled, decays,
    step, beta1, gain1, log_beta1, beta2, gain2, log_beta2, eps, partials,
    VECTORIZED: tl.constexpr, ADOPT: tl.constexpr,
):  # fmt: skip
    tensor, at, mask = locate(chunks, skip, VECTORIZED)
    grad = load_grads(grads, grad_scale, tensor, at, mask, VECTORIZED)
    weight = load_weights(params, masters, tensor, at, mask, VECTORIZED, ADOPT)
    m = load(exp_avgs, tensor, at, mask, VECTORIZED)
    v = load(exp_avg_sqs, tensor, at, mask, VECTORIZED)
    norm, limit = scalar(grad_norm), scalar(max_norm)
    grad *= tl.where((limit > 0) & (norm > limit), limit / norm, 1.0)
    m, v, update = adam_direction(
        decayed(grad, weight, l2), m, v,
        step, beta1, gain1, log_beta1, beta2, gain2, log_beta2, eps, False,
    )  # fmt: skip
    if decays is None:
        update = decayed(update, weight, decoupled)
    else:
        update = decayed(update, weight, tl.load(decays + tensor).to(tl.float32))
    update = tl.where(mask, as_stored(update, updates), 0.0)
    store(exp_avgs, tensor, at, mask, m, VECTORIZED)
    store(exp_avg_sqs, tensor, at, mask, v, VECTORIZED)
    store(updates, tensor, at, mask, update, VECTORIZED)
    report(partials, 0, tl.sum(weight * weight))
    report(partials, 1, tl.sum(update * update))


@kernel(counters=["weight_norms", "update_norms", "adaptive"])
def lamb_apply(
    chunks, skip, updates, params, masters, weight_norms, update_norms, lr, adaptive,
    VECTORIZED: tl.constexpr, ADOPT: tl.constexpr,
):  # fmt: skip
    tensor, at, mask = locate(chunks, skip, VECTORIZED)
    update = load(updates, tensor, at, mask, VECTORIZED)
    weight = load_weights(params, masters, tensor, at, mask, VECTORIZED, ADOPT)
    weight_norm = tl.load(weight_norms + tensor).to(tl.float32)
    update_norm = tl.load(update_norms + tensor).to(tl.float32)
    trusted = (adaptive != 0) & (weight_norm != 0) & (update_norm != 0)
    rate = scalar(lr) * tl.where(trusted, weight_norm / update_norm, 1.0)
    store_weights(params, masters, tensor, at, mask, weight - rate * update, VECTORIZED)


@kernel(counters=["first_run"])
def sgd(
    chunks, skip, grads, params, masters, buffers,
    lr, grad_scale, l2, decoupled, momentum, gain, first_run,
    VECTORIZED: tl.constexpr, ADOPT: tl.constexpr, NESTEROV: tl.constexpr,
):  # fmt: skip
    tensor, at, mask = locate(chunks, skip, VECTORIZED)
    grad = load_grads(grads, grad_scale, tensor, at, mask, VECTORIZED)
    weight = load_weights(params, masters, tensor, at, mask, VECTORIZED, ADOPT)
    update = decayed(grad, weight, l2)
    if buffers is not None:
        velocity = momentum * load(buffers, tensor, at, mask, VECTORIZED) + gain * update
        velocity = tl.where(first_run != 0, update, velocity)
        store(buffers, tensor, at, mask, velocity, VECTORIZED)
        update = update + momentum * velocity if NESTEROV else velocity
    weight -= scalar(lr) * decayed(update, weight, decoupled)
    store_weights(params, masters, tensor, at, mask, weight, VECTORIZED)


@kernel
def adagrad(
    chunks, skip, grads, params, masters, sums, lr, l2, decoupled, eps,
    VECTORIZED: tl.constexpr, ADOPT: tl.constexpr,
):  # fmt: skip
    tensor, at, mask = locate(chunks, skip, VECTORIZED)
    weight = load_weights(params, masters, tensor, at, mask, VECTORIZED, ADOPT)
    grad = decayed(load(grads, tensor, at, mask, VECTORIZED), weight, l2)
    total = load(sums, tensor, at, mask, VECTORIZED) + grad * grad
    weight -= scalar(lr) * decayed(grad / (tl.sqrt(total) + eps), weight, decoupled)
    store_weights(params, masters, tensor, at, mask, weight, VECTORIZED)
    store(sums, tensor, at, mask, total, VECTORIZED)


@kernel(counters=["step", "norms"])
def novograd(
    chunks, skip, grads, params, masters, exp_avgs,
    norms, lr, decay, step, beta1, gain1, log_beta1, log_beta2, eps,
    VECTORIZED: tl.constexpr, ADOPT: tl.constexpr, INSIDE: tl.constexpr,
):  # fmt: skip
    tensor, at, mask = locate(chunks, skip, VECTORIZED)
    grad = load(grads, tensor, at, mask, VECTORIZED)
    weight = load_weights(params, masters, tensor, at, mask, VECTORIZED, ADOPT)
    m = beta1 * load(exp_avgs, tensor, at, mask, VECTORIZED)
    spread = tl.load(norms + tensor).to(tl.float32) / tl.sqrt(correction(log_beta2, step)) + eps
    if INSIDE:
        m += gain1 * decayed(grad / spread, weight, decay)
        update = m / correction(log_beta1, step)
    else:
        m += gain1 * grad
        update = decayed(m / (correction(log_beta1, step) * spread), weight, decay)
    store_weights(params, masters, tensor, at, mask, weight - scalar(lr) * update, VECTORIZED)
    store(exp_avgs, tensor, at, mask, m, VECTORIZED)
