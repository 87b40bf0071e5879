"""An exported program has no Functions, so it must be made of torch's differentiable operators."""

import pytest
import torch
from torch import nn

from apex.contrib.focal_loss.focal_loss import focal_loss
from apex.contrib.group_norm import GroupNorm
from apex.contrib.index_mul_2d import index_mul_2d
from apex.contrib.layer_norm.layer_norm import FastLayerNorm, FastLayerNormFN
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.fused_dense import FusedDenseGeluDense
from apex.mlp import MLP
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.parallel import SyncBatchNorm
from apex.transformer.functional import fused_rope, fused_softmax

pytestmark = pytest.mark.skipif(torch.__version__ < "2.7", reason="cannot tell export from compile")


class Call(nn.Module):
    def __init__(self, function, *tensors):
        super().__init__()
        self.function = function
        for i, tensor in enumerate(tensors):
            self.register_buffer(f"tensor{i}", tensor)

    def forward(self, x):
        return self.function(x, *self._buffers.values())


def labels():
    return torch.randint(8, (8,))


LAYERS = {
    "layer norm": lambda: FusedLayerNorm(8),
    "lean rms norm": lambda: FusedRMSNorm(8, memory_efficient=True),
    "fast norm": lambda: FastLayerNorm(8),
    "fast norm function": lambda: Call(
        lambda x, weight, bias: FastLayerNormFN.apply(x, weight, bias, 1e-5), *torch.randn(2, 8)
    ),
    "batch norm": lambda: SyncBatchNorm(8),
    "group norm": lambda: GroupNorm(2, 8, act="silu"),
    "mlp": lambda: MLP([8, 4, 4]),
    "dense": lambda: FusedDenseGeluDense(8, 4, 4),
    "causal softmax": lambda: Call(
        lambda x: fused_softmax.scaled_upper_triang_masked_softmax(x[None, None], None, 0.5)
    ),
    "masked softmax": lambda: Call(
        lambda x, mask: fused_softmax.scaled_masked_softmax(x[None, None], mask, 0.5),
        torch.rand(1, 1, 8, 8) < 0.3,
    ),
    "rope": lambda: Call(
        lambda x, angles: fused_rope.fused_apply_rotary_pos_emb(x[:, None, None], angles),
        torch.randn(8, 1, 1, 8),
    ),
    "packed rope": lambda: Call(
        lambda x, *others: fused_rope.fused_apply_rotary_pos_emb_thd(x[:, None], *others),
        torch.tensor([0, 3, 8], dtype=torch.int32),
        torch.randn(8, 1, 1, 8),
    ),
    "cross-entropy": lambda: Call(
        lambda x, labels: SoftmaxCrossEntropyLoss.apply(x, labels, 0.1, 0, True), labels()
    ),
    "focal loss": lambda: Call(
        lambda x, *others: focal_loss(x, *others, 8, 0.25, 2.0), labels(), torch.ones(1)
    ),
    "index_mul_2d": lambda: Call(lambda x, index: index_mul_2d(x, x.sin(), index), labels()),
}
# A strict export runs any Function without gradients, and these are called as Functions.
FUNCTIONS = "fast norm function", "cross-entropy"
CASES = [(name, False) for name in LAYERS]
if torch.__version__ >= "2.11":
    CASES += [(name, True) for name in LAYERS if name not in FUNCTIONS]


@pytest.mark.parametrize(("name", "strict"), CASES)
def test_an_exported_layer_gives_the_same_values_and_gradients(device, name, strict):
    layer, x = LAYERS[name]().to(device), torch.randn(8, 8, device=device, requires_grad=True)
    program = torch.export.export(layer, (x,), strict=strict)
    assert "ops.apexjit" not in program.graph_module.code
    expected, got = layer(x), program.module()(x)
    torch.testing.assert_close(got, expected)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (got, expected)))


def test_packed_rope_exports_for_any_number_of_tokens(device):
    layer, tokens = LAYERS["packed rope"]().to(device), torch.export.Dim("tokens", max=1024)
    x, longer = torch.randn(8, 8, device=device), torch.randn(11, 8, device=device)
    program = torch.export.export(layer, (x,), dynamic_shapes=[{0: tokens}], strict=False)
    torch.testing.assert_close(program.module()(longer), layer(longer))


def test_a_padded_row_of_an_exported_loss_may_hold_anything(device):
    layer, x = LAYERS["cross-entropy"]().to(device), torch.randn(8, 8, device=device)
    layer.tensor0[0], x[0] = 0, -torch.inf
    exported = torch.export.export(layer, (x.requires_grad_(),), strict=False).module()
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (exported, layer)))
