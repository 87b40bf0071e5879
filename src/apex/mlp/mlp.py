"""A multi-layer perceptron that runs as one autograd node."""

from collections.abc import Sequence
from itertools import pairwise
from math import sqrt
from typing import Any

import torch
from torch import Tensor, nn

from apexjit.ops import dense, mlp


class MlpFunction(torch.autograd.Function):
    """As `mlp_function`, ignoring autocast. DLRM calls both methods with a context of its own."""

    @staticmethod
    def forward(ctx: Any, bias: int, activation: int, *args: Tensor) -> Tensor:
        ctx.bias = bias
        return dense.forward_and_save(ctx, *mlp.as_chain(bias, activation, args))

    @staticmethod
    def backward(ctx: Any, grad_o: Tensor) -> tuple[Tensor | None, ...]:
        wanted = mlp.by_layer(ctx.bias, ctx.needs_input_grad[2:])
        return None, None, *mlp.by_kind(ctx.bias, dense.backward_from_saved(ctx, grad_o, wanted))


def mlp_function(bias: int, activation: int, *args: Tensor) -> Tensor:
    """`args` is `(input, *weights, *biases)`; `activation` is 0 (none), 1 (relu) or 2 (sigmoid)."""
    return dense.chain(*mlp.as_chain(bias, activation, args))


class MLP(nn.Module):
    """Linear layers between the given sizes, each followed by the activation, the last one too.

    `activation` is "none", "relu" or "sigmoid". The parameters are `weight_0`, `bias_0` and so on.
    """

    def __init__(
        self,
        mlp_sizes: Sequence[int],
        bias: bool = True,
        activation: str = "relu",
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if activation not in mlp.ACTIVATIONS:
            raise TypeError(f"activation is {activation!r}; use one of {mlp.ACTIVATIONS}.")
        if len(mlp_sizes) < 2:
            raise ValueError(f"mlp_sizes is {mlp_sizes}; give the input's size, then each layer's.")
        self.mlp_sizes = list(mlp_sizes)
        self.num_layers = len(mlp_sizes) - 1
        self.bias = 1 if bias else 0
        self.activation = mlp.ACTIVATIONS.index(activation)
        for layer, (inputs, outputs) in enumerate(pairwise(mlp_sizes)):
            weight = torch.empty(outputs, inputs, device=device, dtype=dtype)
            self.register_parameter(f"weight_{layer}", nn.Parameter(weight))
            if bias:
                self.register_parameter(f"bias_{layer}", nn.Parameter(weight.new_empty(outputs)))
        self.reset_parameters()

    # Looked up at each use, since DataParallel, FSDP and `assign=True` replace parameters.
    @property
    def weights(self) -> list[Tensor]:
        return [getattr(self, f"weight_{layer}") for layer in range(self.num_layers)]

    @property
    def biases(self) -> list[Tensor]:
        return [getattr(self, f"bias_{layer}") for layer in range(self.num_layers * self.bias)]

    def reset_parameters(self) -> None:
        for weight in self.weights:
            nn.init.normal_(weight, 0.0, sqrt(2 / sum(weight.shape)))
        for bias in self.biases:
            nn.init.normal_(bias, 0.0, sqrt(1 / len(bias)))

    def forward(self, input: Tensor) -> Tensor:
        return mlp_function(self.bias, self.activation, input, *self.weights, *self.biases)

    def extra_repr(self) -> str:
        activation = mlp.ACTIVATIONS[self.activation]
        return f"{self.mlp_sizes}, bias={bool(self.bias)}, activation={activation!r}"
