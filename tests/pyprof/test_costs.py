"""FLOPs and bytes of real traces, against counts written out here."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from apex.contrib.focal_loss.focal_loss import focal_loss
from apex.contrib.group_norm import GroupNorm
from apex.contrib.index_mul_2d import index_mul_2d
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.mlp import MLP
from apex.normalization import MixedFusedLayerNorm
from apex.optimizers import FusedAdam
from apex.transformer.functional import fused_apply_rotary_pos_emb
from apex.transformer.functional.fused_softmax import scaled_upper_triang_masked_softmax
from apexjit.ops import lists


def total(records, op):
    """The FLOPs and bytes of an operator, which must have run."""
    mine = [record for record in records if record["op"] == [op]]
    assert mine, {record["op"][0] for record in records}
    return sum(record["flops"] for record in mine), sum(record["bytes"] for record in mine)


def test_a_linear_layer_counts_every_operand_at_its_size(parsed, real_device):
    layer = nn.Linear(32, 48, device=real_device)
    x = torch.randn(2, 8, 32, device=real_device, requires_grad=True)
    grad = torch.randn(2, 8, 48, device=real_device)
    records = parsed(lambda: layer(x).backward(grad))
    flops, matrices = 2 * 16 * 32 * 48, 16 * 32 + 32 * 48 + 16 * 48
    assert total(records, "addmm") == (flops, 4 * (matrices + 48))
    assert total(records, "mm") == (2 * flops, 2 * 4 * matrices)


def test_autocast_shows_its_casts_and_one_product_in_16_bits(parsed, real_device):
    a, b = torch.randn(16, 32, device=real_device), torch.randn(32, 8, device=real_device)
    records = parsed(torch.autocast(real_device.type, torch.bfloat16)(lambda: torch.mm(a, b)))
    assert total(records, "mm") == (2 * 16 * 32 * 8, 2 * (16 * 32 + 32 * 8 + 16 * 8))
    assert total(records, "copy_") == (0, (4 + 2) * (16 * 32 + 32 * 8))


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(4, 6, 3, stride=2),
        nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=1, dilation=2),
        nn.Conv2d(4, 8, 3, groups=4),
        nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
    ],
    ids=repr,
)
def test_convolutions(parsed, real_device, layer):
    layer.to(real_device)
    x = torch.randn(2, 4, *[11] * (layer.weight.dim() - 2), device=real_device, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        y = layer(x)
    records = parsed(lambda: layer(x).sum().backward())
    moved = sum(tensor.nbytes for tensor in (x, y, *layer.parameters()))
    assert total(records, "convolution") == (counter.get_total_flops(), moved)
    assert total(records, "convolution_backward")[0] == 2 * counter.get_total_flops()


@pytest.mark.parametrize("causal", [False, True])
def test_attention(parsed, real_device, causal):
    x = torch.randn(2, 3, 128, 64, dtype=torch.bfloat16, device=real_device, requires_grad=True)
    grad = torch.randn_like(x)
    records = parsed(
        lambda: F.scaled_dot_product_attention(x, x, x, is_causal=causal).backward(grad)
    )
    forward, backward = sorted({r["op"][0] for r in records if "_attention" in r["op"][0]})
    product = 2 * (2 * 3) * 128 * 128 * 64 // (2 if causal else 1)
    assert total(records, forward) == (2 * product, 4 * x.nbytes)
    assert total(records, backward)[0] == 5 * product


@pytest.mark.parametrize(
    ("op", "run", "flops", "size"),
    [
        ("add", lambda x, row: x + row, 128, 2 * 512 + 64),
        ("add", lambda x, row: x + row.expand(8, 16), 128, 2 * 512 + 64),
        ("add", lambda x, row: torch.add(row.expand(8, 16), 1, out=x), 128, 512 + 64),
        ("mul", lambda x, row: x * float("inf"), 128, 2 * 512),
        ("mul_", lambda x, row: x.mul_(row), 128, 2 * 512 + 64),
        ("gt", lambda x, row: x > 0, 128, 512 + 128),
        ("gelu", lambda x, row: F.gelu(x, approximate="tanh"), 128, 2 * 512),
        ("sum", lambda x, row: x.sum(), 128, 512),
        ("_softmax", lambda x, row: x.softmax(-1), 128, 2 * 512),
        ("native_layer_norm", lambda x, row: F.layer_norm(x, [16], row, row), 128, 2 * (512 + 64)),
        ("sort", lambda x, row: x.sort(), 0, 0),
    ],
)
def test_other_operators(parsed, real_device, op, run, flops, size):
    x, row = torch.randn(8, 16, device=real_device), torch.randn(16, device=real_device)
    assert total(parsed(lambda: run(x, row)), op) == (flops, size)


def test_a_norm_counts_its_output_in_its_own_dtype(parsed, device):
    layer = MixedFusedLayerNorm(64, memory_efficient=True).to(device, torch.float16)
    x = torch.randn(8, 64, device=device, requires_grad=True)
    grad = torch.randn(8, 64, device=device, dtype=torch.float16)
    records = parsed(lambda: layer(x).backward(grad))
    parameters, statistics = 2 * 2 * 64, 4 * 8
    assert total(records, "norm_forward") == (512, (4 + 2) * 512 + parameters)
    assert total(records, "norm_backward") == (512, (2 + 2 + 4) * 512 + parameters + statistics)
    assert {r["mod"][0] for r in records if "norm_" in r["op"][0]} == {"apex.MixedFusedLayerNorm"}


@pytest.mark.parametrize(
    ("run", "passes"),
    [
        (
            lambda x, i: scaled_upper_triang_masked_softmax(x[None], None, 1.0),
            {"softmax_forward": 2, "softmax_backward": 3},
        ),
        (
            lambda x, i: SoftmaxCrossEntropyLoss.apply(x, i, 0.0, -100),
            {"cross_entropy_forward": 1, "cross_entropy_backward": 2},
        ),
        (
            lambda x, i: focal_loss(x, i, i.sum(), 64, 0.25, 2.0),
            {"focal_loss_forward": 1, "focal_loss_backward": 2},
        ),
        (
            lambda x, i: index_mul_2d(x, x, i),
            {"index_mul_forward": 3, "index_mul_backward": 4},
        ),
        (
            lambda x, i: GroupNorm(2, 4, act="silu").to(x.device)(x.view(4, 4, 16, 16)),
            {"channel_norm_forward": 2, "channel_norm_backward": 3},
        ),
        (
            lambda x, i: fused_apply_rotary_pos_emb(x.view(1, 64, 1, 64), x.new_ones(1, 1, 1, 64)),
            {"rope": 4},
        ),
        (lambda x, i: MLP([64, 64]).to(x.device)(x), {"activation_backward": 3}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_how_often_our_kernels_pass_over_their_input(parsed, kernel_device, run, passes):
    x = torch.randn(64, 64, device=kernel_device, requires_grad=True)
    index = torch.arange(64, device=kernel_device)

    def step():
        y = run(x, index)
        y.backward(torch.ones_like(y))

    records = parsed(step)
    assert {op: total(records, op)[1] // x.nbytes for op in passes} == passes


@pytest.mark.parametrize(
    ("dtype", "options", "per_element"),
    [
        (torch.float32, {}, 4 + 2 * (4 + 4 + 4)),
        (torch.float16, {"master_weights": True, "capturable": True}, 2 + 2 * (2 + 4 + 4 + 4)),
    ],
)
def test_an_optimizer_counts_all_its_tensors(parsed, device, dtype, options, per_element):
    params = [nn.Parameter(torch.ones(8, dtype=dtype, device=device)) for _ in range(32)]
    for param in params:
        param.grad = torch.ones_like(param)
    records = parsed(FusedAdam(params, **options).step)
    assert total(records, "multi_tensor_adam") == (256, 256 * per_element)


def test_a_list_that_is_only_written_counts_once(parsed, device):
    halves, singles = ([torch.ones(24, dtype=d, device=device)] for d in (torch.half, torch.float))
    records = parsed(lambda: lists.scale(halves, singles, 0.5))
    assert total(records, "multi_tensor_scale") == (24, 24 * (2 + 4))
