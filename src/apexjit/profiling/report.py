"""From a training step to a table of its operators."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from apexjit.profiling.calls import calls_in
from apexjit.profiling.columns import aligned
from apexjit.profiling.hints import Hint, hints_for
from apexjit.profiling.inputs import UnreadableError
from apexjit.profiling.limits import seconds_of
from apexjit.profiling.markers import mark_everything
from apexjit.profiling.rows import Row, device_of, rows_of
from apexjit.profiling.trace import read_trace

_HEADER = ["ms", "Time", "Calls", "Pass", "Module", "Op", "FLOPs", "Bytes", "Of limit", "Bound"]
_TEXT = {"Pass", "Module", "Op", "Bound"}
_MOSTLY_IDLE = 0.5


@dataclass(frozen=True, repr=False)
class Report:
    """What `profile` found. Print it, or read its rows."""

    device: torch.device
    step_seconds: float  # without the profiler
    rows: list[Row]
    hints: list[Hint]

    def table(self, rows: int | None = 20) -> str:
        """The slowest `rows` operators, or with None all of them, and the hints."""
        busy, on_gpu = sum(row.seconds for row in self.rows), self.device.type == "cuda"
        place = torch.cuda.get_device_name(self.device) if on_gpu else "the CPU"
        shown, rest = self.rows[:rows], self.rows[len(self.rows[:rows]) :]
        table = [_HEADER, *(_cells(row, busy) for row in shown)]
        lines = [
            f"A step takes {1e3 * self.step_seconds:.2f} ms. "
            f"Under the profiler, its operators take {1e3 * busy:.2f} ms on {place}.\n",
            aligned(table, [header in _TEXT for header in _HEADER]),
        ]
        if rest:
            lines.append(f"{len(rest)} more take {sum(row.seconds for row in rest) / busy:.1%}.")
        if self.hints:
            lines.append(f"\nApex has replacements{'' if on_gpu else ', which pay on a GPU'}:")
            hints = [[f"{h.share:.1%}", h.slow, h.replacement, h.caveat] for h in self.hints]
            lines.append(aligned(hints, [False, True, True, True]))
        if on_gpu and busy < _MOSTLY_IDLE * self.step_seconds:
            lines.append("\nThe GPU mostly waits for the host: try a larger batch or a CUDA graph.")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.table()


def profile(step: Callable[[], object], *, warmup: int = 3) -> Report:
    """Find where a step spends its time, on the GPU if it uses one and otherwise on the CPU.

    `step` is called `warmup` times, so that kernels compile and optimizers create their state,
    once more to time it, and once under torch's profiler.
    """
    if not callable(step):
        raise TypeError(f"Pass a function that takes one step, not a {type(step).__name__}.")
    if torch.autograd._profiler_enabled():
        raise RuntimeError("A profiler is already running, and torch allows only one at a time.")
    with mark_everything():
        for _ in range(warmup):
            step()
        step_seconds = seconds_of(step, _gpu_in_use())
        allocations = _gpu_allocations()
        text = _record(step)
    try:
        trace = read_trace(text)
    except UnreadableError as error:
        raise RuntimeError(f"The step's profile {error}") from None
    if not trace.kernels and _gpu_allocations() > allocations:
        raise RuntimeError(
            "The step uses the GPU, but torch's profiler saw no kernel. It needs CUPTI, which "
            "nsys, ncu or a debugger may be holding."
        )
    if not (calls := calls_in(trace)):
        raise RuntimeError("The step ran no operator that touches a tensor's values.")
    return Report(device_of(calls[0]), step_seconds, rows_of(calls), hints_for(calls))


def _gpu_in_use() -> torch.device | None:
    return torch.device("cuda") if torch.cuda.is_initialized() else None


def _gpu_allocations() -> int:
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0) if _gpu_in_use() else 0


def _record(step: Callable[[], object]) -> str:
    gpu = _gpu_in_use()
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if gpu else [])]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
        step()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        return path.read_text(encoding="utf-8", errors="replace")


def _cells(row: Row, busy: float) -> list[str]:
    return [
        f"{1e3 * row.seconds:.3f}",
        f"{row.seconds / busy:.1%}",
        str(row.calls),
        row.direction,
        row.module or "-",
        row.op,
        _rounded(row.flops),
        _rounded(row.bytes),
        "-" if row.of_limit is None else ">100%" if row.of_limit > 1 else f"{row.of_limit:.0%}",
        row.bound or "-",
    ]


def _rounded(count: int | None) -> str:
    if count is None or count < 1000:
        return "-" if count is None else str(count)
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:.1f}{' kMGTP'[power]}"
