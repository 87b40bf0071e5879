"""Charges a trace's time to calls of operators, and places each call in the user's model."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from apexjit.profiling import costs
from apexjit.profiling.arguments import arguments_of
from apexjit.profiling.trace import Event, Trace

_LAYER = re.compile(r"(?s)layer:\s*(.*)")
# As `markers` writes it, with the module's settings, or as `with_stack` does, with a number.
_MODULE = re.compile(r"(?s)nn\.Module: ([^(]+?)(?:_\d+|\((.*)\))")
_OPTIMIZER = re.compile(r"Optimizer\.\w+#(\w+)\.\w+()")
_FRAME = re.compile(r"(?!(?:torch|apex|apexjit)[/\\])(.+)\((\d+)\): .*")
_BUILT_IN_NODE = re.compile(r"\w+Backward\d+|torch::autograd::\w+")
_TENSOR_CORES = re.compile(
    r"tensorop|[ghiw]mma|xmma(?!.*ffma)|[his](884|1688|16816|16832)|nvjet|flash|fmha|sdpa"
)
_BRACKETED = re.compile(r"<[^<>]*>|\([^()<>]*\)")


@dataclass
class Call:
    """One call of an operator, or one kernel that was launched outside any."""

    event: Event
    # The kernels that it launched. In a trace of the CPU, the operator itself.
    kernels: list[Event]

    @property
    def namespace(self) -> str:
        return self.event.name.rpartition("::")[0] if self.event.is_operator else ""

    @property
    def name(self) -> str:
        if not self.event.is_operator:
            return short_name(self.event)
        return self.event.name.rpartition("::")[2].removeprefix("evaluate_function: ")

    @property
    def duration(self) -> int:
        return sum(kernel.duration for kernel in self.kernels)

    @cached_property
    def arguments(self) -> list[Any]:
        return arguments_of(self.event)

    @cached_property
    def cost(self) -> costs.Cost | None:
        return costs.estimate(self.event.name, self.arguments)

    @property
    def direction(self) -> str:
        return "bprop" if any(event.is_backward_node for event in self._context) else "fprop"

    @property
    def sequence_number(self) -> int | None:
        """What ties a forward operator to its node in the backward pass."""
        numbered = [event for event in self._context if "Sequence number" in event.args]
        return int(numbered[-1].args["Sequence number"]) if numbered else None

    @property
    def layers(self) -> list[str]:
        return [match[1] for match in self._matches(_LAYER)]

    @property
    def modules(self) -> list[tuple[str, str | None]]:
        """The class of each module or optimizer around the call, and its settings if recorded."""
        return [(match[1], match[2]) for match in self._matches(_MODULE, _OPTIMIZER)]

    @property
    def module(self) -> str:
        return next((name for name, _ in reversed(self.modules)), "")

    @property
    def frames(self) -> list[str]:
        frames = (e.name for e in self._context if e.category == "python_function")
        return [f"{match[1]}:{match[2]}" for match in map(_FRAME.fullmatch, frames) if match]

    @cached_property
    def _context(self) -> list[Event]:
        """What encloses the call. Outside a backward node, what enclosed its forward operator."""
        context = [*self.event.enclosing, self.event]
        inside = len(context)
        while nodes := [i for i, event in enumerate(context[:inside]) if event.origin]:
            origin = context[nodes[-1]].origin
            assert origin is not None
            context[: nodes[-1]], inside = origin.enclosing, len(origin.enclosing)
        return context

    def _matches(self, *patterns: re.Pattern[str]) -> Iterator[re.Match[str]]:
        return filter(None, (p.fullmatch(e.name) for e in self._context for p in patterns))


def calls_in(trace: Trace) -> list[Call]:
    """The work on the GPU, or if there was none, that on the CPU."""
    # Under autocast an operator is recorded twice: around the casts, and after them.
    shells = {e for op in trace.operators for e in op.enclosing if e.name == op.name}

    def owner(event: Event) -> Event:
        """The outermost operator with an estimate, or else the innermost."""
        operators = [outer for outer in (*event.enclosing, event) if outer.is_operator]
        known = (op for op in operators if op not in shells and costs.is_known(op.name))
        return next(known, operators[-1] if operators else event)

    work = defaultdict(list)
    if trace.kernels:
        for kernel in trace.kernels:
            work[owner(kernel)].append(kernel)
        return [Call(event, kernels) for event, kernels in work.items()]

    spent: dict[Event, int] = defaultdict(int)
    for operator in trace.operators:
        spent[owner(operator)] += operator.duration
        if callers := [outer for outer in operator.enclosing if outer.is_operator]:
            spent[owner(callers[-1])] -= operator.duration
    return [
        Call(operator, [replace(operator, duration=max(duration, 0))])
        for operator, duration in spent.items()
        if operator not in shells and _does_work(operator)
    ]


def _does_work(operator: Event) -> bool:
    if operator.is_backward_node or _BUILT_IN_NODE.fullmatch(operator.name):
        return False
    return costs.is_known(operator.name) or not costs.only_rearranges(operator.name)


def short_name(kernel: Event) -> str:
    """A C++ kernel's name without its type, namespace, template arguments and parameters."""
    if kernel.category != "kernel":
        return kernel.name
    name, found = kernel.name, 1
    while found:
        name, found = _BRACKETED.subn("", name)
    return re.split(r"::| ", name.strip())[-1]


def uses_tensor_cores(kernel: Event) -> bool:
    """Going by the names that cuBLAS, cuDNN, CUTLASS and the attention libraries give."""
    return kernel.category == "kernel" and bool(_TENSOR_CORES.search(kernel.name))
