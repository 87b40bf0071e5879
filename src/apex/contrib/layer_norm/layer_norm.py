"""Layer norm over the last dimension: `MixedFusedLayerNorm` under other names, for any width."""

from typing import Any

import torch
from torch import Tensor, nn

from apexjit.ops import norm


class FastLayerNormFN(norm.Norm):
    """Ignores autocast. Megatron looks for `memory_efficient` among the names of `forward`."""

    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        x: Tensor,
        gamma: Tensor,
        beta: Tensor,
        epsilon: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        settings = gamma.shape, epsilon, False, gamma.dtype, memory_efficient
        return norm.forward_and_save(ctx, x, gamma, beta, *settings)[0]


@torch.fx.wrap
def _fast_layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, memory_efficient: bool = False
) -> Tensor:
    return norm.normalize(x, weight.shape, weight, bias, epsilon, mixed=True, lean=memory_efficient)


class FastLayerNorm(nn.Module):
    """The output has the weight's dtype, or under autocast the autocast dtype."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        memory_efficient: bool = False,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.epsilon = eps
        self.memory_efficient = memory_efficient
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty_like(self.weight))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return _fast_layer_norm(x, self.weight, self.bias, self.epsilon, self.memory_efficient)

    def extra_repr(self) -> str:
        return f"{self.weight.numel()}, eps={self.epsilon}"
