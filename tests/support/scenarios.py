"""Small programs that use Apex. tests/conformance/recorded.pt holds what NVIDIA's build returned.

Changing a scenario makes its recording meaningless.
"""

import random
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TOLERANCE = {FP32: 2e-4, FP16: 6e-3, BF16: 3e-2}  # on |got - recorded| / |recorded|
SHAPES = [(17, 9), (33,), (2, 3, 5), (1,)]
SCENARIOS = {}
device = "cpu"  # the test sets this


def add(name, fn, *args, tolerance=TOLERANCE[FP32], **options):
    SCENARIOS[name] = (partial(fn, *args, **options), tolerance)


def values(seed, *shape, dtype=FP32):
    draw = random.Random(seed)
    flat = [draw.gauss(0, 1) for _ in range(torch.Size(shape).numel())]
    return torch.tensor(flat).reshape(shape).to(device, dtype)


def tensors(seed, dtype=FP32):
    return [values(seed * 100 + i, *shape, dtype=dtype) for i, shape in enumerate(SHAPES)]


def filled(module, dtype=FP32):
    for i, p in enumerate(module.parameters()):
        p.data = 0.3 * values(50 + i, *p.shape)
    return module.to(device, dtype)


def with_grads(fn, x, params=()):
    out = fn(x.requires_grad_())
    out.backward(values(99, *out.shape, dtype=out.dtype))
    return {"out": out, "dx": x.grad, "dparams": [p.grad for p in params]}


def optimizer(name, dtype=FP32, steps=range(6), saved=None, **options):
    from apex import optimizers

    params = [nn.Parameter(t) for t in tensors(1, dtype)]
    groups = [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.0}]
    opt = getattr(optimizers, name)(groups, **{"lr": 0.05, "weight_decay": 0.1, **options})
    if saved:
        for p, value in zip(params, saved["params"]):
            p.data.copy_(value)
        opt.load_state_dict(saved["optimizer"])
    for step in steps:
        for p, grad in zip(params, tensors(10 + step, dtype)):
            p.grad = grad
        opt.step()
    moved = torch.cat([(p - p0).flatten() for p, p0 in zip(params, tensors(1, dtype))])
    return {"moved": moved, "checkpoint": {"params": params, "optimizer": opt.state_dict()}}


for label, name, options in [
    ("adamw", "FusedAdam", {}),
    ("adam-l2", "FusedAdam", {"adam_w_mode": False}),
    ("adam-uncorrected", "FusedAdam", {"bias_correction": False, "eps": 1e-2}),
    ("adam-capturable", "FusedAdam", {"capturable": True}),
    ("sgd", "FusedSGD", {}),
    ("sgd-dampened", "FusedSGD", {"momentum": 0.9, "dampening": 0.3}),
    ("sgd-nesterov", "FusedSGD", {"momentum": 0.9, "nesterov": True}),
    ("sgd-late-decay", "FusedSGD", {"momentum": 0.9, "wd_after_momentum": True}),
    ("lamb", "FusedLAMB", {"eps": 1e-2}),
    ("lamb-nv", "FusedLAMB", {"use_nvlamb": True, "max_grad_norm": 100.0}),
    ("lamb-l2", "FusedLAMB", {"adam_w_mode": False, "grad_averaging": False}),
    ("lamb-mixed", "FusedMixedPrecisionLamb", {}),
    ("novograd", "FusedNovoGrad", {}),
    ("novograd-max", "FusedNovoGrad", {"norm_type": 0, "init_zero": True}),
    ("novograd-inside", "FusedNovoGrad", {"reg_inside_moment": True, "grad_averaging": False}),
    ("adagrad", "FusedAdagrad", {}),
    ("adagrad-w", "FusedAdagrad", {"adagrad_w_mode": True}),
]:
    add(f"optimizer/{label}", optimizer, name, **options)
    if label in ("adamw", "sgd-dampened", "lamb", "novograd", "adagrad"):
        add(f"resume/{label}", optimizer, name, **options)
add("optimizer/adamw-fp16", optimizer, "FusedAdam", FP16, tolerance=2e-2)
add("optimizer/adamw-bf16", optimizer, "FusedAdam", BF16, tolerance=6e-2)


def amp_training(level, fused, steps=range(6), saved=None, **options):
    """Two accumulated backward passes a step; the second and fifth steps overflow."""
    from apex import amp
    from apex.optimizers import FusedAdam

    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4)
    net = filled(nn.Sequential(*layers))
    before = net[3].weight.detach().clone()
    make = partial(FusedAdam, eps=1e-2) if fused else partial(torch.optim.SGD, momentum=0.9)
    opt = make(net.parameters(), lr=0.05)
    net, opt = amp.initialize(net, opt, opt_level=level, verbosity=0, **options)
    if saved:
        net.load_state_dict(saved["model"])
        opt.load_state_dict(saved["optimizer"])
        amp.load_state_dict(saved["amp"])
    dynamic = level in ("O1", "O2") and "loss_scale" not in options
    scales = []
    for step in steps:
        opt.zero_grad()
        for half in range(2):
            out = net(values(2 * step + half, 12, 8))
            loss = 0.1 * F.mse_loss(out, values(70 + step, 12, 4))
            blow_up = float("inf") if dynamic and step % 3 == 1 and half else 1.0
            with amp.scale_loss(loss * blow_up, opt) as scaled:
                scaled.backward()
        opt.step()
        scales.append(float(amp.state_dict()["loss_scaler0"]["loss_scale"]))
    state = {"model": net.state_dict(), "optimizer": opt.state_dict(), "amp": amp.state_dict()}
    return {
        "moved": net[3].weight.float() - before,
        "scales": scales,
        "amp": amp.state_dict()["loss_scaler0"]["unskipped"],
        "dtypes": [str(t.dtype) for t in (out, net[0].weight, net[1].weight)],
        "saved dtypes": [str(t.dtype) for t in net.state_dict().values()],
        "checkpoint": state,
    }


for level in ("O0", "O1", "O2", "O3"):
    keep = {"keep_batchnorm_fp32": True} if level == "O3" else {}
    add(f"amp/{level}-sgd", amp_training, level, False, tolerance=5e-2, **keep)
    add(f"amp/{level}-fused-adam", amp_training, level, True, tolerance=5e-2, **keep)
add("amp/O2-static-scale", amp_training, "O2", False, tolerance=5e-2, loss_scale=128.0)
add("resume/amp-O1", amp_training, "O1", True, tolerance=5e-2)
add("resume/amp-O2", amp_training, "O2", True, tolerance=5e-2)


def amp_c(name, dtypes, *args, poison=False):
    import amp_C

    lists = [tensors(i + 1, dtype) for i, dtype in enumerate(dtypes)]
    if len(lists) >= 4:
        lists[3] = [t.abs() for t in lists[3]]  # a second moment
    if poison:
        lists[0][1][3] = float("inf")
    flag = torch.zeros(1, dtype=torch.int32, device=device)
    args = [torch.tensor(a, device=device) if isinstance(a, list) else a for a in args]
    returned = getattr(amp_C, name)(65536, flag, lists, *args)
    return {"flag": flag} if poison else {"flag": flag, "lists": lists, "returned": returned}


ADAM = (0.9, 0.99, 1e-3)
HOST_NORM = torch.tensor([4.0])  # Apex reads this one argument from host memory
for label, name, dtypes, *args in [
    ("scale", "multi_tensor_scale", [FP16, FP32], 0.25),
    ("axpby", "multi_tensor_axpby", [FP16, FP32, FP32], 0.5, 2.0, -1),
    ("l2norm", "multi_tensor_l2norm", [FP16], False),
    ("l2norm-each", "multi_tensor_l2norm", [BF16], True),
    ("l2norm-scale", "multi_tensor_l2norm_scale", [FP16, FP32], 0.5, True),
    ("unscale-l2norm", "multi_tensor_unscale_l2norm", [FP32], [0.5], True),
    ("sgd", "multi_tensor_sgd", [FP32] * 3, 0.1, 0.9, 0.2, 0.5, False, False, False, 0.5),
    ("adam", "multi_tensor_adam", [FP32] * 4, 0.5, *ADAM, 3, 1, 1, 0.1),
    ("lamb", "multi_tensor_lamb", [FP32] * 4, 0.5, *ADAM, 3, 1, 0.1, 1, 1, [4.0], 1.0, False),
    ("lamb-1", "multi_tensor_lamb_stage1_cuda", [FP32] * 5, [0.1] * 4, 3, *ADAM, HOST_NORM, 1.0),
    ("lamb-2", "multi_tensor_lamb_stage2_cuda", [FP32] * 2, [2.0] * 4, [3.0] * 4, 0.5, 0.1, False),
]:
    add(f"amp_C/{label}", amp_c, name, dtypes, *args)
    if label in ("scale", "axpby", "l2norm"):
        add(f"amp_C/{label}-overflow", amp_c, name, dtypes, *args, poison=True)


def norm(name, dtype, weight_dtype, **options):
    from apex import normalization

    layer = filled(getattr(normalization, name)((3, 40), **options), weight_dtype)
    for p in layer.parameters():
        p.data += 1
    return with_grads(layer, values(1, 5, 3, 40, dtype=dtype), layer.parameters())


for kind in ("LayerNorm", "RMSNorm"):
    for dtype in TOLERANCE:
        add(f"norm/{kind}-{dtype}", norm, f"Fused{kind}", dtype, dtype, tolerance=TOLERANCE[dtype])
    add(f"norm/{kind}-plain", norm, f"Fused{kind}", FP32, FP32, elementwise_affine=False)
    add(f"norm/{kind}-lean", norm, f"Fused{kind}", FP32, FP32, memory_efficient=True)
    add(f"norm/{kind}-mixed", norm, f"MixedFused{kind}", FP32, FP16, tolerance=TOLERANCE[FP16])


def norm_extension():
    import fused_layer_norm_cuda as ext

    x, weight, bias, dy = values(1, 6, 40), values(2, 40), values(3, 40), values(4, 6, 40)
    forward = ext.forward_affine(x, (40,), weight, bias, 1e-5)
    rms = ext.rms_forward_affine(x, (40,), weight, 1e-5)
    return {
        "forward": forward,
        "backward": ext.backward_affine(dy, *forward[1:], x, (40,), weight, bias, 1e-5, False),
        "rms": rms,
        "rms backward": ext.rms_backward_affine(dy, rms[1], x, (40,), weight, 1e-5, False),
    }


def batch_norm(shape, residual=False, **options):
    from apex.parallel import SyncBatchNorm

    layer = filled(SyncBatchNorm(8, **options))
    extra = [values(2, *shape)] if residual else []
    result = with_grads(lambda x: layer(x, *extra), 2 * values(1, *shape) + 1, layer.parameters())
    return {**result, "running": [layer.running_mean, layer.running_var]}


def batch_norm_extension():
    import syncbn

    x, dy, weight, bias = values(1, 4, 8, 5), values(2, 4, 8, 5), values(3, 8), values(4, 8)
    mean, var = syncbn.welford_mean_var(x)
    counts = torch.tensor([20, 7], dtype=torch.int32, device=device)
    means, variances = torch.stack([mean, bias]), torch.stack([var, weight.abs()])
    merged = syncbn.welford_parallel(means, variances, counts, 1e-5)
    sums = syncbn.reduce_bn(dy, x, mean, merged[2], weight)
    return {
        "stats": [mean, var, *merged],
        "out": syncbn.batchnorm_forward(x, mean, merged[2], weight, bias),
        "sums": sums,
        "dx": syncbn.batchnorm_backward(dy, x, mean, merged[2], weight, *sums[:2], counts),
    }


add("norm/extension", norm_extension)
add("batch-norm/nchw", batch_norm, (4, 8, 5, 5))
add("batch-norm/flat", batch_norm, (9, 8), momentum=None)
add("batch-norm/nhwc-relu", batch_norm, (4, 5, 5, 8), True, channel_last=True, fuse_relu=True)
add("batch-norm/extension", batch_norm_extension)


def mlp(**options):
    from apex.mlp import MLP

    net = filled(MLP([8, 16, 8], **options))
    return with_grads(net, values(1, 24, 8), net.parameters())


def softmax(name, masked):
    from apex.transformer.functional import fused_softmax

    mask = values(2, 2, 1, 32, 32) > 0.5
    mask[0, 0, 3] = True  # a row with nothing to attend to
    op = getattr(fused_softmax, name)
    x = values(1, 2, 4, 32, 32, dtype=FP16)
    return with_grads(lambda x: op(x, mask if masked else None, 0.7), x)


def rope(layout):
    from apex.transformer import functional as ops

    freqs = values(2, 10, 1, 1, 12)
    if layout == "thd":
        starts = torch.tensor([0, 3, 10], dtype=torch.int32, device=device)
        op = partial(ops.fused_apply_rotary_pos_emb_thd, cu_seqlens=starts, freqs=freqs)
        return with_grads(op, values(1, 10, 3, 16))
    if layout == "cached":
        op = partial(ops.fused_apply_rotary_pos_emb_cached, cos_=freqs.cos(), sin_=freqs.sin())
    else:
        op = partial(ops.fused_apply_rotary_pos_emb, freqs=freqs)
    return with_grads(op, values(1, 10, 2, 3, 16))


def cross_entropy(smoothing, dtype):
    from apex.contrib.xentropy import SoftmaxCrossEntropyLoss as Loss

    labels = torch.tensor([3, 0, 36, 7, 0, 1], device=device)
    x = values(1, 6, 37, dtype=dtype)
    return with_grads(lambda x: Loss.apply(x, labels, smoothing, 0, dtype == FP16), x)


for activation in ("relu", "sigmoid", "none"):
    add(f"mlp/{activation}", mlp, activation=activation, tolerance=2e-3)
add("mlp/no-bias", mlp, bias=False, tolerance=2e-3)
add("softmax/causal", softmax, "scaled_upper_triang_masked_softmax", False, tolerance=6e-3)
add("softmax/masked", softmax, "scaled_masked_softmax", True, tolerance=6e-3)
for layout in ("sbhd", "cached", "thd"):
    add(f"rope/{layout}", rope, layout)
add("cross-entropy/plain", cross_entropy, 0.0, FP32)
add("cross-entropy/smoothed-fp16", cross_entropy, 0.1, FP16, tolerance=6e-3)
