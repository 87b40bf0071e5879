"""Layer-wise adaptive rate control, around any optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from apexjit.ops.larc import larc


class LARC(Optimizer):
    """Gives each parameter a rate of its own by rescaling its gradient before the inner step.

        rate = trust_coefficient * |p| / (|g| + weight_decay * |p| + eps)
        g <- (g + weight_decay * p) * (min(rate / lr, 1) if clip else rate)

    Where |p| or |g| is zero, the gradient is left alone and there is no decay. Groups, state and
    hooks are those of `optim`, the inner optimizer.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        trust_coefficient: float = 0.02,
        clip: bool = True,
        eps: float = 1e-8,
    ) -> None:
        if hasattr(optimizer, "grad_sync"):
            raise TypeError(
                f"LARC needs whole gradients in `.grad`, but {type(optimizer).__name__} shards "
                "them. Use FusedAdam under DistributedDataParallel."
            )
        self.optim = optimizer
        self.trust_coefficient = trust_coefficient
        self.clip = clip
        self.eps = eps

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.optim.state

    @property
    def defaults(self) -> Any:  # type: ignore[override]
        return self.optim.defaults

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optim.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optim.param_groups = groups

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_optimizer_") and name.endswith("_hooks"):
            return getattr(self.optim, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("optim", "trust_coefficient", "clip", "eps")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __repr__(self) -> str:
        return repr(self.optim)

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optim.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        groups = self.param_groups
        decays = [group.get("weight_decay", 0) for group in groups]
        decaying = [(group, decay) for group, decay in zip(groups, decays, strict=True) if decay]

        def adapted() -> Any:
            loss = closure() if closure else None
            for group, decay in zip(groups, decays, strict=True):
                self._adapt(group, decay)
            return loss

        try:
            for group, _ in decaying:
                group["weight_decay"] = 0
            if closure:
                return self.optim.step(adapted)
            adapted()
            return self.optim.step()
        finally:
            for group, decay in decaying:
                group["weight_decay"] = decay

    @torch.no_grad()
    def _adapt(self, group: dict[str, Any], decay: float) -> None:
        if params := [param for param in group["params"] if param.grad is not None]:
            limit = group["lr"] if self.clip else None
            grads = [param.grad for param in params]
            larc(grads, params, self.trust_coefficient, decay, self.eps, limit)
