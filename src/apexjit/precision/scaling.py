"""The loss scale, and the decision to skip a step after an overflow."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor

from apexjit.precision.forks import never_free_in_children

# With no minimum given, the scale stops where float16 gradients start to vanish. While the loss
# itself is not finite no scale can help, so it stops at 1 and stays usable for what follows.
LOWEST_SCALE = 2.0**-14
LOWEST_SCALE_FOR_BAD_LOSS = 1.0

Scale = float | Tensor


def positive(name: str, value: Any) -> float:
    """`value` as a finite float above zero."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, but is {value!r}.")
    return number


class LossScale:
    """A loss scale that, if dynamic, falls on overflow and rises after `window` clean checks.

    Unscaling raises `flag`, and `check` closes a round of passes. The check waits for nothing: the
    flag is on its way to the host, and is awaited only when somebody needs the outcome. After
    `keep_on_device` the outcome never leaves the device, so a CUDA graph can hold the whole cycle.
    """

    def __init__(
        self,
        value: float,
        *,
        dynamic: bool,
        factor: float = 2.0,
        window: int = 2000,
        lowest: float | None = None,
        highest: float = math.inf,
    ) -> None:
        self.dynamic, self.factor, self.window = dynamic, factor, window
        self.lowest, self.highest = lowest, highest
        self.overflowed = False  # at the latest check
        self.flag = torch.zeros(1, dtype=torch.int32, device="cpu")
        self.gates: set[StepGate] = set()  # those that the next outcome concerns
        self._value, self._clean_checks = value, 0
        self._on_device: tuple[Tensor, Tensor] | None = None  # the same two
        self._readback: _Readback | None = None
        self._loss: Tensor | None = None  # of a check whose outcome has not been read

    @property
    def value(self) -> float:
        self.settle()
        return self._on_device[0].item() if self._on_device else self._value

    @value.setter
    def value(self, value: float) -> None:
        self.settle()
        self._value = positive("The loss scale", value)
        if self._on_device:
            self._on_device[0].fill_(self._value)

    @property
    def clean_checks(self) -> int:
        self.settle()
        return int(self._on_device[1]) if self._on_device else self._clean_checks

    @clean_checks.setter
    def clean_checks(self, count: int) -> None:
        self.settle()
        self._clean_checks = int(count)
        if self._on_device:
            self._on_device[1].fill_(self._clean_checks)

    @property
    def is_on_device(self) -> bool:
        return self._on_device is not None

    def restore(self, value: float, clean_checks: int) -> None:
        """Take saved state, in which a dynamic scale may have decayed to nothing."""
        self.value = max(float(value), self.lowest or LOWEST_SCALE) if self.dynamic else value
        self.clean_checks = clean_checks

    def keep_on_device(self, device: torch.device) -> None:
        value = torch.tensor(self.value, dtype=torch.float32, device=device)
        self._on_device = value, torch.tensor(self.clean_checks, device=device)
        self.flag = self.flag.to(device)

    def begin(self, device: torch.device) -> Scale:
        """The scale for a new pass. An overflow that no check has seen yet stays flagged."""
        self.settle()
        if self.overflowed:
            self.clear()
        if self._on_device:
            return self._on_device[0].clone()
        if self.flag.is_cpu and device.type != "cpu":
            self.flag = self.flag.to(device, non_blocking=True)
        return self._value

    def clear(self) -> None:
        self.settle()
        self.overflowed = False
        self.flag.zero_()

    def check(self, loss: Tensor) -> None:
        """Update the scale by the flag, and close the waiting gates if it is raised."""
        if not self.dynamic:
            self._clean_checks += 1
        elif self._on_device:
            self._check_on_device(*self._on_device, loss)
        else:
            if self._readback is None or self._readback.device != self.flag.device:
                self._readback = _Readback(self.flag.device)
            self._readback.start(self.flag)
            self._loss = loss.detach()

    def settle(self) -> None:
        """Wait for the outcome of the latest check, if it is still out."""
        if self._loss is not None and self._readback is not None:
            loss, self._loss = self._loss, None
            self._conclude(self._readback.result(), loss)

    def conclude_for(self, gate: "StepGate") -> None:
        """Give a gate its outcome now, even if its passes left their check for later."""
        self.settle()
        if gate not in self.gates:
            return
        if self._on_device:
            self._check_on_device(*self._on_device, None)
        elif self.flag.item():
            self._conclude(True, None)
        self.gates.discard(gate)

    def check_now(self, loss: Tensor | None = None) -> bool:
        """Update the scale and say whether to skip the step, which is left to the caller."""
        self.settle()
        self.gates.clear()
        self._conclude(self.dynamic and (self.overflowed or bool(self.flag.item())), loss)
        return self.overflowed

    def update(self, overflowed: bool, loss: Tensor | None = None) -> None:
        value, clean_checks = self.value, self.clean_checks + 1
        if overflowed:
            floor = self.lowest or LOWEST_SCALE
            crossing = not self.lowest and value / self.factor < LOWEST_SCALE_FOR_BAD_LOSS
            if crossing and loss is not None and not loss.isfinite().all():
                floor = min(value, LOWEST_SCALE_FOR_BAD_LOSS)
            value, clean_checks = max(value / self.factor, floor), 0
        elif self.dynamic and clean_checks >= self.window:
            value, clean_checks = min(value * self.factor, self.highest), 0
        self.value, self.clean_checks = value, clean_checks

    def _conclude(self, overflowed: bool, loss: Tensor | None) -> None:
        self.overflowed = overflowed
        self.update(overflowed, loss)
        if overflowed:
            for gate in self.gates:
                gate.closed_by = self
        self.gates.clear()

    def _check_on_device(self, value: Tensor, clean_checks: Tensor, loss: Tensor | None) -> None:
        """`update`, with no branch on anything that the device knows.

        Without a loss it acts on an overflow alone, and counts no clean check.
        """
        overflowed = self.flag[0] != 0
        for gate in self.gates:
            gate.note(overflowed)
        self.gates.clear()
        self.flag.zero_()
        lowered = (value / self.factor).clamp_(min=self.lowest or LOWEST_SCALE)
        if not self.lowest and loss is not None:
            usable = lowered.maximum(value.clamp(max=LOWEST_SCALE_FOR_BAD_LOSS))
            lowered = lowered.where(loss.detach().isfinite().all().to(value.device), usable)
        due = clean_checks.add_(int(loss is not None)) >= self.window
        raised = (value * self.factor).clamp_(max=self.highest).where(due, value)
        torch.where(overflowed, lowered, raised, out=value)
        clean_checks.masked_fill_(overflowed | due, 0)


class _Readback:
    """Brings a flag to the host while the host goes on queueing work."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._arrival = torch.cuda.Event() if device.type == "cuda" else None
        self._copy = torch.zeros(1, device="cpu", dtype=torch.int32, pin_memory=bool(self._arrival))
        never_free_in_children(self)

    def start(self, flag: Tensor) -> None:
        if self._arrival and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "A CUDA graph cannot hold dynamic loss scaling unless every optimizer can skip a "
                "step on the device. Use FusedAdam(capturable=True), or a static loss_scale."
            )
        self._copy.copy_(flag, non_blocking=bool(self._arrival))
        if self._arrival:
            self._arrival.record(torch.cuda.current_stream(self.device))

    def result(self) -> bool:
        if self._arrival:
            self._arrival.synchronize()
        return bool(self._copy.item())


class StepGate:
    """Remembers, for one optimizer, whether any pass since its last step overflowed."""

    def __init__(self) -> None:
        self.closed_by: LossScale | None = None
        self.found_inf: Tensor | None = None  # in its place, for scales that stay on the device
        self._scales: list[LossScale] = []

    def watch(self, scale: LossScale) -> None:
        if scale.dynamic:
            scale.gates.add(self)
            if scale not in self._scales:
                self._scales.append(scale)

    def note(self, overflowed: Tensor) -> None:
        if self.found_inf is None:
            self.found_inf = overflowed.reshape(()).float()
        else:
            self.found_inf.masked_fill_(overflowed.reshape(()), 1)

    def is_closed(self) -> bool:
        """Whether a check has found an overflow. Waits for the device."""
        for scale in self._scales:
            scale.settle()
        return self.closed_by is not None or bool(self.found_inf)

    def conclude(self) -> None:
        for scale in self._scales:
            scale.conclude_for(self)

    def reopen(self) -> None:
        self.closed_by = self.found_inf = None


class IterationCounter(Protocol):
    """The older scalers, which count iterations where `LossScale` counts clean checks."""

    cur_scale: float
    cur_iter: int
    last_overflow_iter: int
    scale_factor: float
    scale_window: int


def next_scale_by_iteration(scaler: IterationCounter, overflowed: bool) -> None:
    if overflowed:
        scaler.cur_scale = max(scaler.cur_scale / scaler.scale_factor, 1)
        scaler.last_overflow_iter = scaler.cur_iter
    elif (scaler.cur_iter - scaler.last_overflow_iter) % scaler.scale_window == 0:
        scaler.cur_scale *= scaler.scale_factor
    scaler.cur_iter += 1
