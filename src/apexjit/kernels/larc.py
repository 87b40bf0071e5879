"""Layer-wise adaptive rate control."""

import triton.language as tl

from apexjit.runtime.chunks import load, locate, scalar, store
from apexjit.runtime.kernel import kernel


@kernel
def larc(
    chunks, skip, grads, params, grad_squares, param_squares, trust, decay, eps, lr,
    VECTORIZED: tl.constexpr,
):  # fmt: skip
    tensor, at, mask = locate(chunks, skip, VECTORIZED)
    grad_norm = tl.sqrt(tl.load(grad_squares + tensor).to(tl.float32))
    param_norm = tl.sqrt(tl.load(param_squares + tensor).to(tl.float32))
    rate = trust * param_norm / (grad_norm + decay * param_norm + eps)
    if lr is not None:
        rate = tl.minimum(rate / scalar(lr), 1.0, tl.PropagateNan.ALL)
    grad = load(grads, tensor, at, mask, VECTORIZED)
    adapted = grad
    if params is not None:
        adapted = grad + decay * load(params, tensor, at, mask, VECTORIZED)
    adapts = (grad_norm != 0) & (param_norm != 0)
    store(grads, tensor, at, mask, tl.where(adapts, adapted * rate, grad), VECTORIZED)
