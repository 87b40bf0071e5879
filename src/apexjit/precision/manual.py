"""What the two classes named FP16_Optimizer share.

Unlike amp, they see no edges of a backward pass. Gradients add up in the model, scaled, and each
unscaling gives the masters the sum so far.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from apexjit.precision import gradients
from apexjit.precision.masters import MasterWeights

Groups = list[list[Tensor]]


class ManualOptimizer:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._weights = MasterWeights(optimizer)
        self._gradients = gradients.Gradients(self._weights)
        self._loss: Tensor | None = None
        # What the gradients now in the model were multiplied by, if there are any.
        self._half_scale: float | None = None
        self._direct_scale: float | None = None

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    @property
    def _device(self) -> torch.device:
        return next(iter(self._weights.halves or self._weights.direct)).device

    def _by_group(self) -> tuple[Groups, Groups, Groups]:
        self._weights.refresh()
        return self._weights.by_group()

    def _zero_gradients(self, set_to_none: bool) -> None:
        self._weights.refresh()
        self._half_scale = self._direct_scale = self._loss = None
        for params in self._weights.halves, self._weights.masters, self._weights.direct:
            gradients.zero(params, set_to_none)

    def _backward(self, loss: Tensor, scale: float, retain_graph: bool = False) -> None:
        """Bring any earlier gradients to this scale, so that autograd may add to them."""
        weights = self._weights
        weights.refresh()
        for params, held in (
            (weights.halves, self._half_scale),
            (weights.direct, self._direct_scale),
        ):
            if held not in (None, scale):
                self._gradients.unscale(params, scale / held, None, to_masters=False)
        self._half_scale = self._direct_scale = scale
        self._loss = loss.detach()
        (loss.float() * scale).backward(retain_graph=retain_graph)

    def _unscale(self, scale: float, flag: Tensor | None) -> None:
        """`scale` is for a script that scales the loss itself, and so never calls `backward`."""
        weights = self._weights
        weights.refresh()
        weights.drop_gradients()
        if self._loss is None:
            self._half_scale = self._direct_scale = scale
        self._gradients.unscale((), 1 / (self._half_scale or scale), flag)
        factor, self._direct_scale = 1 / (self._direct_scale or scale), 1.0
        self._gradients.unscale(weights.direct, factor, flag, to_masters=False)

    def _update(self, *args: Any, **kwargs: Any) -> Any:
        self._weights.refresh()
        self._weights.adopt()
        result = self.optimizer.step(*args, **kwargs)
        self._weights.publish()
        return result

    def _current(self, groups: Callable[[], Groups]) -> Groups:
        """Masters for a checkpoint, with whatever was written to the model since the last step."""
        masters = groups()
        self._weights.adopt()
        return [[master.detach() for master in group] for group in masters]

    def _load(self, state: Any, masters: Groups, saved: Sequence[Sequence[Tensor]]) -> None:
        have, given = ([[list(t.shape) for t in group] for group in gs] for gs in (masters, saved))
        if have != given:
            raise ValueError(
                f"The checkpoint's master weights have shapes {given}, but this optimizer's have "
                f"{have}. Build the model and its parameter groups as they were when it was saved."
            )
        self.optimizer.load_state_dict(state)
        self._weights.adopt()  # so that an earlier load of the model does not count as newer
        for group, values in zip(masters, saved, strict=True):
            for master, value in zip(group, values, strict=True):
                master.detach().copy_(value.detach())


def pieces_of(flat: Tensor, params: Sequence[Tensor]) -> list[Tensor]:
    """Views of a flat tensor, in the shapes of the parameters that it joins."""
    pieces = flat.detach().split([param.numel() for param in params])
    return [piece.view(param.shape) for piece, param in zip(pieces, params, strict=True)]
