"""The yardstick's workloads. NVIDIA's Apex was timed on exactly these, so they never change.

Each goes through Apex's public names, forward and backward where there is one, and is offered for
whichever peers can do the same job.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
PEERS = ("apex", "torch", "compiled", "liger")


class Job(NamedTuple):
    run: Callable[[], object]
    min_bytes: int = 0


Workload = Callable[[str], Job | None]


def randn(*shape: int, dtype: torch.dtype, grad: bool = False) -> torch.Tensor:
    return torch.randn(*shape, dtype=dtype, device="cuda", requires_grad=grad)


def forward_backward(peer, fn, x, params=(), passes=5) -> Job:
    """`passes` counts how often an input-sized tensor must cross the memory bus."""
    if peer == "compiled":
        torch.compiler.reset()
        fn = torch.compile(fn, dynamic=False)
    grad = torch.randn_like(fn(x))
    leaves = [x, *params]

    def run():
        for leaf in leaves:
            leaf.grad = None
        fn(x).backward(grad)

    return Job(run, passes * x.nbytes)


def transformer_shapes(layers: int, width: int, vocab: int) -> list[tuple[int, ...]]:
    block = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block += [(3 * width,), (4 * width,)] + [(width,)] * 6
    return [(vocab, width), *block * layers]


def adapter_shapes(count: int, rank: int, width: int) -> list[tuple[int, ...]]:
    return [(rank, width), (width, rank)] * (count // 2)


def with_grads(shapes: Sequence[tuple[int, ...]], dtype: torch.dtype) -> list[nn.Parameter]:
    params = [nn.Parameter(randn(*shape, dtype=dtype)) for shape in shapes]
    for p in params:
        p.grad = torch.randn_like(p)
    return params


def optimizer(peer, name, shapes, dtype=FP32) -> Job | None:
    stock = {
        "FusedAdam": partial(torch.optim.AdamW, fused=True),
        "FusedSGD": partial(torch.optim.SGD, fused=True),
        "FusedAdagrad": partial(torch.optim.Adagrad, foreach=True),
    }
    if peer == "apex":
        from apex import optimizers

        make = getattr(optimizers, name)
    elif peer == "torch" and name in stock and dtype == FP32:
        make = stock[name]  # with half parameters torch keeps half state: not the same job
    else:
        return None
    params = with_grads(shapes, dtype)
    extra = {"momentum": 0.9} if name == "FusedSGD" else {}
    opt = make(params, lr=1e-5, weight_decay=0.01, **extra)
    # Backward hands over new gradient tensors every step, so alternate between two sets.
    grads = [[p.grad for p in params], [torch.randn_like(p) for p in params]]

    def run():
        grads.reverse()
        for p, g in zip(params, grads[0]):
            p.grad = g
        opt.step()

    param_passes = {"FusedLAMB": 5, "FusedNovoGrad": 4}.get(name, 3)
    state_passes = {"FusedAdam": 4, "FusedLAMB": 6}.get(name, 2)
    return Job(run, sum(param_passes * p.nbytes + state_passes * 4 * p.numel() for p in params))


def clip(peer, shapes) -> Job | None:
    if peer == "apex":
        from apex.contrib.clip_grad import clip_grad_norm_
    elif peer == "torch":
        clip_grad_norm_ = nn.utils.clip_grad_norm_
    else:
        return None
    params = with_grads(shapes, FP32)
    limit = [1000.0]

    def run():
        limit[0] *= 0.99  # always below the current norm, so every call has to scale
        clip_grad_norm_(params, limit[0])

    return Job(run, 3 * sum(p.nbytes for p in params))


def norm(peer, kind, rows, width, dtype=BF16, backward=True) -> Job:
    if peer == "apex":
        from apex.normalization import FusedLayerNorm, FusedRMSNorm

        layer = {"layer": FusedLayerNorm, "rms": FusedRMSNorm}[kind](width)
    elif peer == "liger":
        from liger_kernel.transformers import LigerLayerNorm, LigerRMSNorm

        rms = kind == "rms"
        layer = LigerRMSNorm(width, in_place=False) if rms else LigerLayerNorm(width, bias=True)
    else:
        layer = {"layer": nn.LayerNorm, "rms": nn.RMSNorm}[kind](width, eps=1e-5)
    layer.to("cuda", dtype)
    x = randn(rows, width, dtype=dtype, grad=backward)
    if backward:
        return forward_backward(peer, layer, x, layer.parameters())
    layer.requires_grad_(False)
    return Job(partial(torch.compile(layer) if peer == "compiled" else layer, x), 2 * x.nbytes)


def batch_norm(peer, n, c, side, channels_last=False) -> Job | None:
    if peer == "liger":
        return None
    x = randn(n, c, side, side, dtype=FP16)
    if peer == "apex":
        from apex.parallel import SyncBatchNorm

        layer = SyncBatchNorm(c, channel_last=channels_last)
        x = x.permute(0, 2, 3, 1).contiguous() if channels_last else x
    else:
        layer = nn.BatchNorm2d(c)
        x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    return forward_backward(peer, layer.cuda(), x.requires_grad_(), layer.parameters(), passes=8)


def softmax(peer, batch, heads, length, causal) -> Job | None:
    if peer == "liger":
        return None
    if causal:
        mask = torch.ones(length, length, dtype=torch.bool, device="cuda").triu(1)
    else:
        mask = torch.rand(batch, 1, length, length, device="cuda") < 0.2
    if peer == "apex":
        from apex.transformer.functional import fused_softmax as ops

        op = ops.scaled_upper_triang_masked_softmax if causal else ops.scaled_masked_softmax
    else:

        def op(x, mask, scale):
            return (x * scale).masked_fill(mask, -10000.0).softmax(-1)

    x = randn(batch, heads, length, length, dtype=BF16, grad=True)
    return forward_backward(peer, lambda x: op(x, mask, 0.125), x, passes=3.5 if causal else 5)


def cross_entropy(peer, rows, classes) -> Job:
    labels = torch.randint(1, classes, (rows,), device="cuda")
    if peer == "apex":
        from apex.contrib.xentropy import SoftmaxCrossEntropyLoss

        def fn(x):
            return SoftmaxCrossEntropyLoss.apply(x, labels, 0.1, 0, True).mean()
    elif peer == "liger":  # overwrites the logits with their gradient
        from liger_kernel.transformers import LigerCrossEntropyLoss

        fn = partial(LigerCrossEntropyLoss(label_smoothing=0.1), target=labels)
    else:

        def fn(x):
            return F.cross_entropy(x.float(), labels, label_smoothing=0.1)

    return forward_backward(peer, fn, randn(rows, classes, dtype=FP16, grad=True), passes=3)


def rope(peer, length, batch, heads, dim) -> Job | None:
    if peer == "liger":
        return None
    freqs = randn(length, 1, 1, dim, dtype=FP32)
    if peer == "apex":
        from apex.transformer.functional import fused_apply_rotary_pos_emb as op
    else:

        def op(x, freqs):
            a, b = x.chunk(2, -1)
            return x * freqs.cos().to(x.dtype) + torch.cat([-b, a], -1) * freqs.sin().to(x.dtype)

    x = randn(length, batch, heads, dim, dtype=BF16, grad=True)
    return forward_backward(peer, lambda x: op(x, freqs), x, passes=4)


def mlp(peer, batch, sizes) -> Job | None:
    if peer == "liger":
        return None
    if peer == "apex":
        from apex.mlp import MLP

        net = MLP(list(sizes))
    else:
        pairs = zip(sizes, sizes[1:])
        net = nn.Sequential(*(m for a, b in pairs for m in (nn.Linear(a, b), nn.ReLU())))
    x = randn(batch, sizes[0], dtype=FP16, grad=True)
    return forward_backward(peer, net.to("cuda", FP16), x, net.parameters(), passes=0)


def dense_gelu_dense(peer, rows, width) -> Job | None:
    if peer == "liger":
        return None
    if peer == "apex":
        from apex.fused_dense import FusedDenseGeluDense

        net = FusedDenseGeluDense(width, 4 * width, width)
    else:
        gelu = nn.GELU(approximate="tanh")
        net = nn.Sequential(nn.Linear(width, 4 * width), gelu, nn.Linear(4 * width, width))
    for p in net.to("cuda", FP16).parameters():
        nn.init.normal_(p, std=0.02)
    x = randn(rows, width, dtype=FP16, grad=True)
    return forward_backward(peer, net, x, net.parameters(), passes=0)


class Block(nn.Module):
    def __init__(self, width: int, norm_class: type[nn.Module]) -> None:
        super().__init__()
        self.norm1, self.norm2 = norm_class(width), norm_class(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def train_step(peer, level, model, batch, size) -> Job | None:
    """One whole step as an Apex script writes it; for torch, autocast and GradScaler."""
    if peer not in ("apex", "torch"):
        return None
    if peer == "apex":
        from apex import amp
        from apex.normalization import FusedLayerNorm as norm_class
        from apex.optimizers import FusedAdam as adam
        from apex.optimizers import FusedSGD as sgd
    else:
        norm_class = nn.LayerNorm
        adam, sgd = partial(torch.optim.AdamW, fused=True), partial(torch.optim.SGD, fused=True)
    if model == "gpt2":
        blocks = [Block(768, norm_class) for _ in range(12)]
        head = [norm_class(768), nn.Linear(768, 50304, bias=False)]
        net = nn.Sequential(nn.Embedding(50304, 768), *blocks, *head, nn.Flatten(0, 1)).cuda()
        x = torch.randint(50304, (batch, size), device="cuda")
        y, opt = x.roll(-1, 1).flatten(), adam(net.parameters(), lr=1e-5)
    else:
        from torchvision.models import resnet50

        net = resnet50().to("cuda", memory_format=torch.channels_last)
        x = randn(batch, 3, size, size, dtype=FP32).contiguous(memory_format=torch.channels_last)
        y = torch.randint(1000, (batch,), device="cuda")
        opt = sgd(net.parameters(), lr=1e-4, momentum=0.9)

    if peer == "apex":
        net, opt = amp.initialize(net, opt, opt_level=level, verbosity=0)

        def run():
            opt.zero_grad()
            with amp.scale_loss(F.cross_entropy(net(x), y), opt) as loss:
                loss.backward()
            nn.utils.clip_grad_norm_(amp.master_params(opt), 1.0)
            opt.step()
    else:
        scaler = torch.amp.GradScaler()

        def run():
            opt.zero_grad()
            with torch.autocast("cuda", FP16):
                loss = F.cross_entropy(net(x), y)
            scaler.scale(loss).backward()
            scaler.unscale_(opt)
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            scaler.step(opt)
            scaler.update()

    for _ in range(20):  # let the loss scale settle, so that no timed step is skipped
        run()
    return Job(run)


def case(fn: Callable[..., Job | None], *args: object, **options: object) -> Workload:
    return lambda peer: fn(peer, *args, **options)


GPT2, LORA = transformer_shapes(12, 768, 50257), adapter_shapes(1000, 8, 1024)
DLRM = (480, 1024, 1024, 512, 256, 1)
WORKLOADS: dict[str, Workload] = {
    "adam/gpt2": case(optimizer, "FusedAdam", GPT2),
    "adam/1.3b-bf16": case(optimizer, "FusedAdam", transformer_shapes(24, 2048, 50257), BF16),
    "adam/1000-small": case(optimizer, "FusedAdam", LORA),
    "sgd/gpt2": case(optimizer, "FusedSGD", GPT2),
    "sgd/1000-small": case(optimizer, "FusedSGD", LORA),
    "lamb/gpt2": case(optimizer, "FusedLAMB", GPT2),
    "lamb/1000-small": case(optimizer, "FusedLAMB", LORA),
    "novograd/gpt2": case(optimizer, "FusedNovoGrad", GPT2),
    "adagrad/gpt2": case(optimizer, "FusedAdagrad", GPT2),
    "clip/gpt2": case(clip, GPT2),
    "clip/1000-small": case(clip, LORA),
    "layer-norm/512x768": case(norm, "layer", 512, 768),
    "layer-norm/512x768-inference": case(norm, "layer", 512, 768, backward=False),
    "layer-norm/65536x1024": case(norm, "layer", 65536, 1024),
    "layer-norm/32768x1024-fp32": case(norm, "layer", 32768, 1024, FP32),
    "layer-norm/16384x4096": case(norm, "layer", 16384, 4096),
    "layer-norm/8192x12288": case(norm, "layer", 8192, 12288),
    "layer-norm/524288x128": case(norm, "layer", 524288, 128),
    "rms-norm/512x4096": case(norm, "rms", 512, 4096),
    "rms-norm/16384x4096": case(norm, "rms", 16384, 4096),
    "rms-norm/16384x8192": case(norm, "rms", 16384, 8192),
    "rms-norm/524288x128": case(norm, "rms", 524288, 128),
    "batch-norm/64x256x56": case(batch_norm, 64, 256, 56),
    "batch-norm/64x256x56-nhwc": case(batch_norm, 64, 256, 56, channels_last=True),
    "batch-norm/4x64x256": case(batch_norm, 4, 64, 256),
    "softmax/causal-2048": case(softmax, 4, 16, 2048, causal=True),
    "softmax/masked-512": case(softmax, 32, 16, 512, causal=False),
    "cross-entropy/8192x50257": case(cross_entropy, 8192, 50257),
    "cross-entropy/4096x128256": case(cross_entropy, 4096, 128256),
    "rope/4096x4x32x128": case(rope, 4096, 4, 32, 128),
    "mlp/1024": case(mlp, 1024, DLRM),
    "mlp/65536": case(mlp, 65536, DLRM),
    "dense-gelu-dense/16384x1024": case(dense_gelu_dense, 16384, 1024),
    "train/gpt2-O2-2x512": case(train_step, "O2", "gpt2", 2, 512),
    "train/gpt2-O2-16x1024": case(train_step, "O2", "gpt2", 16, 1024),
    "train/resnet50-O2-64": case(train_step, "O2", "resnet50", 64, 224),
    "train/gpt2-O1-2x512": case(train_step, "O1", "gpt2", 2, 512),
}
