"""Group norm with a fused SiLU. Apex's choices of passes and versions all run the same code."""

from typing import Any

import torch
from torch import Tensor, nn

from apexjit.ops import group_norm as ops
from apexjit.ops.gradients import needs_graph


class GroupNorm(nn.Module):
    """`torch.nn.GroupNorm`, followed by SiLU if `act` is "silu" or "swish".

    The output has the input's dtype, under autocast too, and its memory format.
    """

    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        act: str | None = None,
    ) -> None:
        super().__init__()
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(
                f"num_channels ({num_channels}) must be divisible by num_groups ({num_groups})."
            )
        ops.activation_named(act)
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine, self.act = eps, affine, act and act.lower()
        for name in "weight", "bias":
            values = torch.empty(num_channels, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if affine else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None and self.bias is not None:
            nn.init.ones_(self.weight)
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        activation = ops.activation_named(self.act)
        return ops.group_norm(input, self.num_groups, self.weight, self.bias, self.eps, activation)

    def extra_repr(self) -> str:
        text = f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}"
        return f"{text}, act={self.act}" if self.act else text


def cuda_group_norm_nhwc_one_pass(
    x: Tensor,
    G: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    act: str | None = None,
) -> Tensor:
    return ops.group_norm(x, G, weight, bias, eps, ops.activation_named(act))


cuda_group_norm_nhwc_two_pass = cuda_group_norm_v2_nhwc = cuda_group_norm_nhwc_one_pass


def torch_group_norm(
    x: Tensor, g: int, w: Tensor | None, b: Tensor | None, eps: float, act: str | None = ""
) -> Tensor:
    return ops.group_norm(x, g, w, b, eps, ops.activation_named(act))


def group_norm_nhwc_fprop(
    x: Tensor,
    G: int,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    act: str | None = None,
    passes: int = 1,
    use_group_norm_v2: bool = False,
) -> tuple[Tensor, Tensor]:
    """The output, and flat pairs of each group's mean and mean of squares."""
    return ops.forward(x, G, weight, bias, eps, ops.activation_named(act))


def group_norm_nhwc_bprop(
    grad_output: Tensor,
    sums: Tensor,
    x: Tensor,
    G: int,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    act: str | None = None,
    passes: int = 1,
    use_group_norm_v2: bool = False,
) -> tuple[Any, ...]:
    """The gradients of the input, the weight and the bias."""
    if needs_graph(grad_output):
        raise RuntimeError(
            "Group norm's bare backward pass cannot be differentiated. Call `GroupNorm`, and "
            "backpropagate with `create_graph=True`."
        )
    return ops.backward(grad_output, x, G, weight, bias, eps, ops.activation_named(act))


_library = torch.library.Library("apex", "FRAGMENT")
_ARGUMENTS = (
    "Tensor x, int G, Tensor weight, Tensor bias, float eps, str? act=None, int passes=1,"
    " bool use_group_norm_v2=False"
)
for _function, _signature in (
    (group_norm_nhwc_fprop, f"({_ARGUMENTS}) -> (Tensor, Tensor)"),
    (
        group_norm_nhwc_bprop,
        f"(Tensor grad_output, Tensor sums, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    ),
):
    _name = _library.define(_function.__name__ + _signature)
    _library.impl(_name, _function, "CompositeImplicitAutograd")
