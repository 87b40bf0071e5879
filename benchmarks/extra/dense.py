"""The weight gradient that Megatron accumulates, and `index_mul_2d`."""

from functools import partial

import torch
from workloads import BF16, FP16, FP32, Job, case, forward_backward, randn


def weight_gradient(peer, rows, inputs, outputs) -> Job | None:
    """Plain torch rounds the product to 16 bits before adding it, which Apex does not."""
    if peer == "liger":
        return None
    if peer == "apex":
        from fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp32 as op
    else:

        def op(x, dy, total):
            total.add_(dy.t() @ x)

    if peer == "compiled":
        torch.compiler.reset()
        op = torch.compile(op, dynamic=False)
    x, dy = randn(rows, inputs, dtype=BF16), randn(rows, outputs, dtype=BF16)
    return Job(partial(op, x, dy, randn(outputs, inputs, dtype=FP32)))


def index_mul(peer, entries, rows, width, dtype) -> Job | None:
    if peer == "liger":
        return None
    if peer == "apex":
        from apex.contrib.index_mul_2d import index_mul_2d as op
    else:

        def op(table, factor, index):
            return table[index] * factor

    table, factor = (randn(n, width, dtype=dtype, grad=True) for n in (entries, rows))
    index = torch.randint(entries, (rows,), device="cuda")
    return forward_backward(peer, lambda factor: op(table, factor, index), factor, [table])


WORKLOADS = {
    "weight-gradient/512x1024x1024": case(weight_gradient, 512, 1024, 1024),
    "weight-gradient/8192x4096x11008": case(weight_gradient, 8192, 4096, 11008),
    "index-mul/16384x64": case(index_mul, 1000, 16384, 64, FP32),
    "index-mul/1048576x128": case(index_mul, 50000, 2**20, 128, FP32),
    "index-mul/1048576x128-fp16": case(index_mul, 50000, 2**20, 128, FP16),
}
