"""What the optimizers' operations share: their operands, and the steps common to their twins.

Every operation updates its tensors in place, and takes any float dtypes, layouts and devices.
`lr`, `grad_scale` and `step` may be one-element tensors, which kernels read on the device. If
`skip`, another such tensor, is not zero, nothing is written.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apexjit.ops.lists import Scalar, Tensors
from apexjit.runtime.batches import Batch

Step = int | Tensor
PARAMS = 1  # every operation's lists begin with gradients, parameters and masters


class Weights(NamedTuple):
    """The parameters to update, and optionally the more precise copies that hold their values."""

    params: Tensors
    masters: Tensors | None = None
    # Whether an element that is no longer its master rounded, because somebody loaded or edited
    # it, replaces the master's. Otherwise the parameters are only written.
    adopt: bool = False

    @property
    def lists(self) -> tuple[Tensors, Tensors | None]:
        return self.params, self.masters


class Decay(NamedTuple):
    """The weight decay that joins the gradient, or that which joins the finished update."""

    l2: float
    decoupled: float

    @classmethod
    def of(cls, weight_decay: Scalar, *, decoupled: object) -> "Decay":
        return cls(0.0, float(weight_decay)) if decoupled else cls(float(weight_decay), 0.0)


class Moments(NamedTuple):
    """How two running averages advance: average = beta * average + gain * value.

    Gains and logarithms are taken here, since in float32 `1 - 0.999` is off by 1 part in 80,000.
    """

    step: Step
    beta1: float
    gain1: float
    log_beta1: float  # minus infinity turns bias correction off
    beta2: float
    gain2: float
    log_beta2: float
    eps: float

    @classmethod
    def of(
        cls,
        step: Step,
        betas: tuple[Scalar, Scalar],
        eps: Scalar,
        *,
        bias_correction: object = True,
        grad_averaging: object = True,
    ) -> "Moments":
        beta1, beta2 = map(float, betas)
        log1, log2 = (math.log(b) if bias_correction and b else -math.inf for b in (beta1, beta2))
        gain1 = 1 - beta1 if grad_averaging else 1.0
        step = step if isinstance(step, Tensor) else int(step)
        if bias_correction and type(step) is int and step < 1:
            raise ValueError(f"step is {step}; bias correction needs a count that starts at 1.")
        return cls(step, beta1, gain1, log1, beta2, 1 - beta2, log2, float(eps))

    @property
    def as_in_torch(self) -> bool:
        """Whether gradients are averaged and the bias is corrected, as torch's Adam always does."""
        return self.gain1 == 1 - self.beta1 and self.log_beta1 > -math.inf


def correction(log_beta: float, step: Step, dtype: torch.dtype) -> Any:
    """1 - beta^step."""
    if log_beta == -math.inf:
        return 1.0
    if isinstance(step, Tensor):
        return -torch.expm1(step.to(dtype) * log_beta)
    return -math.expm1(step * log_beta)


def read_weights(
    batch: Batch, params: list[Tensor], masters: list[Tensor] | None, adopt: bool
) -> list[Tensor]:
    """The list that a twin updates, before it calls `publish`."""
    if masters is None:
        return params
    for param, master in zip(params, masters, strict=True) if adopt else ():
        torch.where(master.to(batch.dtypes[PARAMS]) == param, master, param, out=master)
    return masters


def publish(weights: list[Tensor], params: list[Tensor]) -> None:
    if weights is not params:
        torch._foreach_copy_(params, weights)


def torch_fuses(weights: list[Tensor]) -> bool:
    """Whether a twin takes torch's fused step, which makes one pass and no temporaries."""
    # Not for 16-bit tensors, on which a CPU's `_fused_sgd_` gives wrong results.
    return weights[0].is_cpu and weights[0].dtype is torch.float32


def step_counts(weights: list[Tensor], step: Step) -> list[Tensor]:
    return [weights[0].new_full((), float(step))] * len(weights)


def _beside(tensors: list[Tensor], number: Scalar) -> Scalar:
    """A CPU would wrap a plain number again for each tensor, which triples a small one's time."""
    if isinstance(number, Tensor) or not tensors[0].is_cpu:
        return number
    return tensors[0].new_full((), number)


def scaled(tensors: list[Tensor], factor: Scalar | None) -> list[Tensor]:
    if factor is None:
        return tensors
    return list(torch._foreach_mul(tensors, _beside(tensors, factor)))


def scale_(tensors: list[Tensor], factor: Scalar) -> None:
    torch._foreach_mul_(tensors, _beside(tensors, factor))


def decayed(tensors: list[Tensor], weights: list[Tensor], decay: float) -> list[Tensor]:
    return list(torch._foreach_add(tensors, weights, alpha=decay)) if decay else tensors


def blend_(averages: list[Tensor], values: list[Tensor], beta: float, gain: float) -> None:
    if gain == 1 - beta:
        torch._foreach_lerp_(averages, values, gain)
    else:
        scale_(averages, beta)
        torch._foreach_add_(averages, values, alpha=gain)


def shrink_(weights: list[Tensor], lr: Scalar, decoupled: float) -> None:
    if decoupled:
        scale_(weights, 1 - lr * decoupled)


def descend_(
    weights: list[Tensor], rate: Scalar, updates: list[Tensor], spreads: list[Tensor] | None = None
) -> None:
    """weight -= rate * update / spread. A rate on the device is not read by the host."""
    if isinstance(rate, Tensor) and not rate.is_cpu:
        updates, rate = scaled(updates, rate), 1.0
    if spreads is None:
        torch._foreach_add_(weights, updates, alpha=-float(rate))
    else:
        torch._foreach_addcdiv_(weights, updates, spreads, -float(rate))


def offset_(tensors: list[Tensor], number: Scalar) -> None:
    if isinstance(number := _beside(tensors, number), Tensor):
        torch._foreach_add_(tensors, number, alpha=1)  # without alpha, the host would read it
    else:
        torch._foreach_add_(tensors, number)


def corrected_rate(lr: Scalar, moments: Moments) -> Scalar:
    """The learning rate with both bias corrections folded in, as the Adam paper suggests."""
    logs = moments.log_beta1, moments.log_beta2
    first, second = (correction(log_beta, moments.step, torch.float32) for log_beta in logs)
    return lr * second**0.5 / first
