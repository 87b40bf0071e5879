"""A parameter under a sparsity mask, and an optimizer's step that keeps it so."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class MaskedParameter:
    """Its tensors are looked up on each use, since moving or casting a module replaces them."""

    module_name: str
    module: nn.Module
    name: str

    def __str__(self) -> str:
        return f"{self.module_name}::{self.name} {list(self.weight.shape)}"

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.name)

    @property
    def mask(self) -> Tensor:
        return getattr(self.module, f"__{self.name}_mma_mask")

    @property
    def pruned_values(self) -> Tensor | None:
        return getattr(self.module, f"__{self.name}_mma_pruned_p", None)

    @property
    def density(self) -> float:
        return self.mask.count_nonzero().item() / self.mask.numel()

    def add_buffers(self, keep_pruned_values: bool) -> None:
        register = self.module.register_buffer
        register(f"__{self.name}_mma_mask", torch.ones_like(self.weight, dtype=torch.bool))
        if keep_pruned_values:
            register(f"__{self.name}_mma_pruned_p", torch.zeros_like(self.weight, device="cpu"))

    @torch.no_grad()
    def prune(self, calculator: Callable[[Tensor], Tensor]) -> None:
        self.mask.copy_(calculator(self.weight).reshape(self.mask.shape))
        if self.pruned_values is not None:
            self.pruned_values.copy_(self.weight.masked_fill(self.mask, 0))
        self.weight.masked_fill_(~self.mask, 0)

    @torch.no_grad()
    def restore(self) -> None:
        if self.pruned_values is not None:
            self.weight.add_(self.pruned_values.to(self.weight))
            self.pruned_values.zero_()
            self.mask.fill_(True)


def mask_steps(optimizer: Any, parameters: Sequence[MaskedParameter]) -> None:
    """Make this instance's `step` mask the gradients before it and the weights after it."""
    inner = optimizer.step

    # Schedulers need a bound method, and a GradScaler reads its signature.
    @functools.wraps(getattr(inner, "__func__", inner))
    def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = _with_masters(optimizer, parameters)
        for weight, mask in pairs:
            if weight.grad is not None:
                weight.grad.data.mul_(mask)
        loss = inner(*args, **kwargs)
        for weight, mask in pairs:
            weight.data.mul_(mask)
        return loss

    optimizer.step = MethodType(step, optimizer)


def _with_masters(
    optimizer: Any, parameters: Sequence[MaskedParameter]
) -> list[tuple[Tensor, Tensor]]:
    """Each weight with its mask, and likewise the master that amp updates in its place."""
    pairs = [(parameter.weight, parameter.mask) for parameter in parameters]
    stash = getattr(optimizer, "_amp_stash", None)
    halves = map(id, getattr(stash, "all_fp16_params", ()))
    masters = dict(zip(halves, getattr(stash, "all_fp32_from_fp16_params", ()), strict=False))
    return pairs + [(masters[id(weight)], mask) for weight, mask in pairs if id(weight) in masters]
