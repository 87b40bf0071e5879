"""What the autograd Functions share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def needs_graph(*tensors: Tensor | None) -> bool:
    """If not, an operator can skip its Function and whatever it would save for backward."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def eager_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` less its Python prelude, which only compilers and transforms need."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def one_per_input(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    """Pad or cut to the arguments that `apply` was given, which `torch.compile` insists on."""
    count = len(ctx.needs_input_grad)
    return (gradients + (None,) * count)[:count]


def differentiable_backward(
    twin: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad: Tensor
) -> list[Tensor | None]:
    """The gradients of `twin(*inputs)`, for a backward pass under `create_graph`.

    The forward pass is run again because saved statistics carry no graph, and second derivatives
    through them would be silently wrong.
    """
    # Fresh views, so that an input computed from another does not add to that one's gradient.
    views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    wanted = [view for view in views if needs_graph(view)]
    found = iter(torch.autograd.grad(twin(*views), wanted, grad, create_graph=True))  # type: ignore[arg-type]
    return [next(found) if needs_graph(view) else None for view in views]


class GradientHandle(torch.autograd.Function):
    """Zeros that take no memory and pass their gradient on to a tensor that is not kept."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.new_zeros(()).expand_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
