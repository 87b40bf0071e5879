"""The loss scaler, under the names that training scripts reach for."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from apexjit.ops import lists
from apexjit.precision.scaling import LossScale, positive

Gradients = Sequence[Tensor | None]

# A pickled scaler holds these, as one pickled by NVIDIA's Apex does.
_PICKLED = (
    "dynamic",
    "_loss_scale",
    "_unskipped",
    "_scale_factor",
    "_scale_seq_len",
    "_min_loss_scale",
    "_max_loss_scale",
)


def alias(name: str) -> Any:
    """A second name for an attribute of a `LossScale`, in step with the latest check."""
    read = attrgetter(name)

    def get(scale: LossScale) -> Any:
        scale.settle()
        return read(scale)

    def put(scale: LossScale, value: Any) -> None:
        scale.settle()
        setattr(scale, name, value)

    return property(get, put)


class LossScaler(LossScale):
    """A static scale, or with `loss_scale="dynamic"` one that follows the overflows."""

    _loss_scale = alias("value")
    _unskipped = alias("clean_checks")
    _scale_factor = alias("factor")
    _scale_seq_len = alias("window")
    _min_loss_scale = alias("lowest")
    _max_loss_scale = alias("highest")
    _has_overflow = alias("overflowed")

    def __init__(
        self,
        loss_scale: float | str,
        init_scale: float = 2.0**16,
        scale_factor: float = 2.0,
        scale_window: int = 2000,
        min_loss_scale: float | None = None,
        max_loss_scale: float = 2.0**24,
    ) -> None:
        dynamic = loss_scale == "dynamic"
        lowest = positive("min_loss_scale", min_loss_scale) if min_loss_scale else None
        if not max_loss_scale >= (lowest or 0) or not max_loss_scale:
            raise ValueError(
                f"max_loss_scale must be above 0 and at least min_loss_scale ({min_loss_scale}), "
                f"but is {max_loss_scale}."
            )
        super().__init__(
            positive("The loss scale", min(max_loss_scale, init_scale) if dynamic else loss_scale),
            dynamic=dynamic,
            factor=positive("scale_factor", scale_factor),
            window=scale_window,
            lowest=lowest,
            highest=max_loss_scale,
        )

    @property
    def _overflow_buf(self) -> Tensor:
        """One int32, which unscaling sets to 1. Scripts hand it to `amp_C`, or put in their own."""
        return self.flag

    @_overflow_buf.setter
    def _overflow_buf(self, flag: Tensor) -> None:
        self.settle()
        self.flag, self.overflowed = flag, False

    def loss_scale(self) -> float:
        return self.value

    def clear_overflow_state(self) -> None:
        self.clear()

    def update_scale(self) -> bool:
        """Follow `_overflow_buf`. True means that the caller should skip the step."""
        return self.check_now()

    def unscale(
        self,
        model_grads: Gradients,
        master_grads: Gradients,
        unused_scale: object,
        models_are_masters: bool = False,
        scale_override: float | None = None,
    ) -> None:
        """master = model / scale."""
        scale = self.value if scale_override is None else scale_override
        if columns := _present(model_grads, master_grads):
            lists.scale(columns[0], columns[1], 1 / scale, found_inf=self.flag)

    def unscale_with_stashed(
        self,
        model_grads: Gradients,
        stashed_master_grads: Gradients,
        master_grads: Gradients,
        scale_override: tuple[float, float, float] | None = None,
    ) -> None:
        """master = model / scale + stashed. The override has the scale of each of the three."""
        new, old, out = scale_override or (self.value, 1.0, 1.0)
        if columns := _present(model_grads, stashed_master_grads, master_grads):
            xs, ys, targets = columns
            lists.axpby(xs, ys, targets, out / new, out / old, found_inf=self.flag, check="x")

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        LossScaler.__init__(self, 1.0)
        for name in state.keys() & set(_PICKLED) - {"_loss_scale"}:
            setattr(self, name, state[name])
        self.restore(state["_loss_scale"], state["_unskipped"])


class Scalers(list[LossScaler]):
    """Those of one call to `initialize`, one for each loss."""

    restored = False  # from a checkpoint
    used = False
    retired = False  # used before a later call, and not since


def _present(*columns: Gradients) -> list[Any]:
    """The lists, less the positions where the first has None."""
    rows = [row for row in zip(*columns, strict=True) if row[0] is not None]
    return list(zip(*rows, strict=True))


# FP16_Optimizer's state dict holds a scaler, which `torch.load` would otherwise refuse.
torch.serialization.add_safe_globals([LossScaler])
