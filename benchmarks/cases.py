"""Draws jobs at sizes that nobody tuned for, each with the same job in plain torch.

Tensors are made on torch's default device.
"""

import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from workloads import BF16, FP32

import amp_C
import fused_layer_norm_cuda
import fused_rotary_positional_embedding
import scaled_masked_softmax_cuda
import xentropy_cuda
from apex import optimizers
from apex.contrib.clip_grad import clip_grad_norm_
from apex.contrib.focal_loss.focal_loss import focal_loss
from apex.contrib.group_norm import GroupNorm
from apex.contrib.index_mul_2d import index_mul_2d
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.fused_dense import FusedDenseGeluDense
from apex.mlp import MLP
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.normalization.fused_layer_norm import fused_layer_norm_affine, fused_rms_norm_affine
from apex.parallel import SyncBatchNorm
from apex.transformer.functional import fused_apply_rotary_pos_emb, fused_softmax

MODEL_WIDTHS = (64, 128, 384, 768, 1000, 1152, 2048, 3584, 4096, 5120, 8192, 14336)
VOCABULARIES = (10, 1000, 21843, 30522, 32000, 50257, 128256, 151936)
CHANNELS = (32, 64, 96, 128, 320, 512, 640, 1280, 2048)


class Layer(NamedTuple):
    """Functions of `x`. `passes` counts how often a tensor of its size must cross the bus."""

    ours: Callable[[Tensor], Tensor]
    theirs: Callable[[Tensor], Tensor]
    x: Tensor
    parameters: Sequence[Tensor] = ()
    passes: tuple[float, float] = (0, 0)  # forward alone, and with backward
    differentiable: bool = True


class Step(NamedTuple):
    ours: Callable[[], object]
    theirs: Callable[[], object]
    min_bytes: float
    theirs_compiled: Callable[[], object] | None = None


class Draw(random.Random):
    """Random choices, and the words that describe them."""

    def __init__(self, seed: str, most_elements: int, dtypes: Sequence[torch.dtype]) -> None:
        super().__init__(seed)
        self.most_elements, self.dtypes = most_elements, dtypes
        self.words: list[str] = []

    def named(self, *options):
        choice = self.choice(options)
        self.words.append(str(choice).removeprefix("torch."))
        return choice

    def chance(self, word: str, probability: float) -> bool:
        if taken := self.random() < probability:
            self.words.append(word)
        return taken

    def size(self, low: int, high: int) -> int:
        return round(math.exp(self.uniform(math.log(low), math.log(max(low, high)))))

    def width(self, usual: Sequence[int] = MODEL_WIDTHS) -> int:
        return self.choice(usual) if self.random() < 0.75 else self.size(usual[0], usual[-1])

    def count(self, each: int, most: int = 2**20) -> int:
        """How many items of `each` elements. Half the draws are near the largest allowed."""
        most = max(1, min(most, self.most_elements // each))
        return self.size(max(1, most // 4) if self.random() < 0.5 else 1, most)

    def input(self, *shape: int) -> Tensor:
        self.words.append("x".join(map(str, shape)))
        dtype, offset = self.named(*self.dtypes), int(self.chance("misaligned", 0.15))
        return torch.randn(offset + math.prod(shape), dtype=dtype)[offset:].view(shape)

    def images(self, channels: int) -> Tensor:
        side = self.size(4, min(256, math.isqrt(self.most_elements // channels)))
        x = self.input(self.count(channels * side**2, 1024), channels, side, side)
        last = self.chance("channels-last", 0.5)
        return x.contiguous(memory_format=torch.channels_last) if last else x

    def parameters(self) -> list[nn.Parameter]:
        count = self.size(10, 10_000)
        largest = 8 * self.count(count, self.most_elements)
        sizes = [self.size(1, largest) for _ in range(count)]
        self.words.append(f"{count} tensors, {sum(sizes)} elements")
        dtypes = self.dtypes if self.chance("mixed", 0.25) else [self.named(FP32, *self.dtypes)]
        offset = int(self.chance("misaligned", 0.2))
        params = [nn.Parameter(torch.randn(size, dtype=self.choice(dtypes))) for size in sizes]
        for param in params:
            param.grad = torch.randn(offset + len(param), dtype=param.dtype)[offset:]
        return params


def norm(draw: Draw) -> Layer:
    rms, width = draw.named("layer", "rms") == "rms", draw.width()
    interface = draw.named("module", "module", "function", "extension")
    x = draw.input(draw.count(width), width)
    mixed = interface == "module" and x.dtype != FP32 and draw.chance("float32-weights", 0.3)
    ours = (FusedRMSNorm if rms else FusedLayerNorm)(width).to(FP32 if mixed else x.dtype)
    plain = (nn.RMSNorm if rms else nn.LayerNorm)(width, eps=1e-5).to(ours.weight.dtype)
    weights, shape = list(ours.parameters()), (width,)
    if interface == "module":
        theirs = (lambda x: plain(x.float()).to(x.dtype)) if mixed else plain
        return Layer(ours, theirs, x, [*weights, *plain.parameters()], (2, 5))

    native = F.rms_norm if rms else F.layer_norm
    function = fused_rms_norm_affine if rms else fused_layer_norm_affine
    bare = fused_layer_norm_cuda.rms_forward_affine if rms else fused_layer_norm_cuda.forward_affine
    calls = {
        "function": lambda x: function(x, *weights, shape, 1e-5),
        "extension": lambda x: bare(x, shape, *weights, 1e-5)[0],
    }
    return Layer(
        calls[interface], lambda x: native(x, shape, *weights, 1e-5), x, weights, (2, 5),
        interface != "extension",
    )  # fmt: skip


def softmax(draw: Draw) -> Layer:
    form = draw.named("causal", "masked", "extension")
    length = draw.width((32, 77, 128, 197, 512, 577, 1024, 2048))
    heads = min(draw.choice((1, 12, 16)), max(1, draw.most_elements // length**2))
    x = draw.input(draw.count(heads * length**2, 1024), heads, length, length)
    mask = torch.rand(len(x), 1, length, length) < 0.2
    if form == "causal":
        mask = torch.ones(length, length, dtype=torch.bool).triu(1)
    op = {
        "causal": fused_softmax.scaled_upper_triang_masked_softmax,
        "masked": fused_softmax.scaled_masked_softmax,
        "extension": scaled_masked_softmax_cuda.forward,
    }[form]
    return Layer(
        lambda x: op(x, mask, 0.125),
        lambda x: (x * 0.125).masked_fill(mask, -10000.0).softmax(-1),
        x, (), (1.5, 3.5) if form == "causal" else (2, 5), form != "extension",
    )  # fmt: skip


def rope(draw: Draw) -> Layer:
    heads, dim = draw.choice((1, 8, 12, 28, 40)), draw.choice((32, 64, 80, 96, 128, 256))
    batch = draw.size(1, 16)
    x = draw.input(draw.count(batch * heads * dim, 2**17), batch, heads, dim)
    freqs, bare = torch.randn(len(x), 1, 1, dim), draw.chance("extension", 0.25)
    op = fused_rotary_positional_embedding.forward if bare else fused_apply_rotary_pos_emb

    def plain(x):
        a, b = x.chunk(2, -1)
        return x * freqs.cos().to(x.dtype) + torch.cat([-b, a], -1) * freqs.sin().to(x.dtype)

    return Layer(lambda x: op(x, freqs, False), plain, x, (), (2, 4), not bare)


def cross_entropy(draw: Draw) -> Layer:
    classes, smoothing = draw.width(VOCABULARIES), 0.1 * draw.chance("smoothed", 0.5)
    x = draw.input(draw.count(classes), classes)
    labels, bare = torch.randint(1, classes, (len(x),)), draw.chance("extension", 0.25)

    def ours(x):
        if bare:
            return xentropy_cuda.forward(x, labels, smoothing, True)[0]
        return SoftmaxCrossEntropyLoss.apply(x, labels, smoothing, 0, True)

    def plain(x):
        losses = F.cross_entropy(x.float(), labels, reduction="none", label_smoothing=smoothing)
        return (losses, x.float().logsumexp(1))[0] if bare else losses  # which returns both

    return Layer(ours, plain, x, (), (1, 3), not bare)


def focal(draw: Draw) -> Layer:
    classes = draw.width((8, 20, 80, 91, 264, 1203))
    x = draw.input(draw.count(classes), classes)
    labels, positives = torch.randint(-1, classes, (len(x),)), torch.tensor(float(len(x)))

    def plain(x):
        x, positive = x.float(), labels[:, None] == torch.arange(classes, device=x.device)
        entropy = F.binary_cross_entropy_with_logits(x, positive.float(), reduction="none")
        p = x.sigmoid()
        return (torch.where(positive, 0.25 * (1 - p) ** 2, 0.75 * p**2) * entropy).sum() / positives

    return Layer(lambda x: focal_loss(x, labels, positives, classes, 0.25, 2), plain, x, (), (1, 3))


def _modules(ours: nn.Module, theirs: nn.Module, x: Tensor, passes=(0, 0)) -> Layer:
    return Layer(ours, theirs, x, [*ours.parameters(), *theirs.parameters()], passes)


def batch_norm(draw: Draw) -> Layer:
    channels = draw.width(CHANNELS)
    x = draw.images(channels)
    return _modules(SyncBatchNorm(channels), nn.BatchNorm2d(channels), x, (3, 8))


def group_norm(draw: Draw) -> Layer:
    channels, silu = draw.choice(CHANNELS), draw.chance("silu", 0.5)
    x = draw.images(channels)
    ours, plain = GroupNorm(32, channels, act="silu" if silu else None), nn.GroupNorm(32, channels)
    plain = nn.Sequential(plain, nn.SiLU()) if silu else plain
    return _modules(ours.to(x.dtype), plain.to(x.dtype), x, (3, 8))


def dense(draw: Draw) -> Layer:
    gelu = draw.named("mlp", "dense-gelu-dense") != "mlp"
    a, b, c = sizes = [draw.width((13, 64, 256, 480, 1000, 1152)) for _ in range(3)]
    draw.words.append("-".join(map(str, sizes)))
    x = draw.input(draw.count(8 * max(sizes)), a)
    if gelu:
        ours, plain = FusedDenseGeluDense(a, b, c), [nn.GELU(approximate="tanh"), nn.Linear(b, c)]
    else:
        ours, plain = MLP(sizes), [nn.ReLU(), nn.Linear(b, c), nn.ReLU()]
    return _modules(ours.to(x.dtype), nn.Sequential(nn.Linear(a, b), *plain).to(x.dtype), x)


def index_mul(draw: Draw) -> Layer:
    width = draw.width((16, 64, 128, 256))
    x = draw.input(draw.count(width), width)
    table = torch.randn(draw.size(1, len(x)), width, dtype=x.dtype, requires_grad=True)
    index = torch.randint(len(table), (len(x),))
    draw.words.append(f"{len(table)} entries")
    return Layer(lambda x: index_mul_2d(table, x, index), lambda x: table[index] * x, x, [table])


def optimizer(draw: Draw) -> Step:
    """With half parameters, torch's state is half too, so it moves fewer bytes than Apex's."""
    name, params = draw.named("Adam", "SGD", "Adagrad"), draw.parameters()
    options = {"lr": 1e-5, "weight_decay": 0.01} | ({"momentum": 0.9} if name == "SGD" else {})
    ours = getattr(optimizers, f"Fused{name}")(params, **options)
    form = "fused" if params[0].is_cuda and name != "Adagrad" else "foreach"
    theirs = getattr(torch.optim, name.replace("Adam", "AdamW"))(params, **options, **{form: True})
    state_bytes = 16 if name == "Adam" else 8
    return Step(ours.step, theirs.step, sum(3 * p.nbytes + state_bytes * len(p) for p in params))


def gradient_pass(draw: Draw) -> Step:
    name, params = draw.named("clip", "amp_C-scale", "amp_C-l2norm"), draw.parameters()
    grads, flag = [param.grad for param in params], torch.zeros(1, dtype=torch.int32)
    size = sum(grad.nbytes for grad in grads)
    if name == "amp_C-scale":
        ours = partial(amp_C.multi_tensor_scale, 65536, flag, [grads, grads], -1.0)
        unscale = torch._amp_foreach_non_finite_check_and_unscale_
        if grads[0].is_cuda and BF16 in {grad.dtype for grad in grads}:  # which that refuses
            return Step(ours, partial(torch._foreach_mul_, grads, -1.0), 2 * size)
        return Step(ours, partial(unscale, grads, torch.zeros(1), -torch.ones(1)), 2 * size)
    if name == "amp_C-l2norm":
        ours = partial(amp_C.multi_tensor_l2norm, 65536, flag, [grads], True)
        return Step(ours, lambda: torch.stack(torch._foreach_norm(grads)).norm(), size)
    limit = [1.0]

    def clip(function):
        limit[0] *= 0.99  # always below the current norm, so every call has to scale
        function(params, limit[0])

    return Step(partial(clip, clip_grad_norm_), partial(clip, nn.utils.clip_grad_norm_), 3 * size)


# In the proportions in which they are drawn.
FAMILIES = (
    *(norm, optimizer, softmax, norm, cross_entropy, batch_norm, norm, gradient_pass),
    *(rope, group_norm, norm, optimizer, dense, focal, index_mul),
)
