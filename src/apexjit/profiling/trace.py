"""Reads the JSON that torch's profiler exports: what ran, inside what, and who launched it."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any
from urllib.parse import quote, unquote

from apexjit.profiling.inputs import HOW_TO_RECORD, UnreadableError

_RANGES = ("cpu_op", "user_annotation", "python_function")
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_BACKWARD = "autograd::engine::evaluate_function: "


@dataclass(eq=False, slots=True)
class Event:
    category: str
    name: str
    thread: tuple[Any, Any]  # the process and the thread; for a GPU kernel, those that launched it
    start: int  # in nanoseconds
    duration: int
    args: dict[str, Any]
    # Outermost first. For a GPU kernel, what enclosed its launch.
    enclosing: tuple["Event", ...] = field(default=(), repr=False)
    # For a node of the backward pass, the operator that created it.
    origin: "Event | None" = field(default=None, repr=False)

    @property
    def is_operator(self) -> bool:
        return self.category == "cpu_op"

    @property
    def is_backward_node(self) -> bool:
        return self.name.startswith(_BACKWARD)


@dataclass(frozen=True)
class Trace:
    """Both lists are in order of starting."""

    operators: list[Event]
    kernels: list[Event]


def escaped(name: str) -> str:
    """A range's name that survives the profiler, whose JSON takes only ASCII and no escapes."""
    return quote(name, safe=" !#$&'()*+,/:;<=>?@[]^`{|}")


def read_trace(text: str) -> Trace:
    try:
        # Timestamps have more digits than a float holds.
        document = json.loads(text, parse_float=Decimal, strict=False)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and '"traceEvents"' in text:
            cause = "It was cut short or edited, or a range has a double quote in its name."
            raise UnreadableError(
                f"is a trace that breaks at line {error.lineno}. {cause}"
            ) from None
        document = None
    if not isinstance(document, dict) or "traceEvents" not in document:
        raise UnreadableError(f"is not a trace from torch's profiler. {HOW_TO_RECORD}")
    return _connect(document["traceEvents"])


def _connect(entries: list[dict[str, Any]]) -> Trace:
    events = sorted(
        (_event(entry) for entry in entries if entry.get("ph") == "X"),
        key=lambda event: (event.start, -event.duration),
    )
    _nest(event for event in events if event.category in _RANGES + _LAUNCHES)
    operators = [event for event in events if event.is_operator]
    kernels = [event for event in events if event.category in _ON_GPU]
    _find_launchers(kernels, operators, [e for e in events if e.category in _LAUNCHES])
    _find_origins(operators, [entry for entry in entries if entry.get("cat") == "fwdbwd"])
    return Trace(operators, kernels)


def _event(entry: dict[str, Any]) -> Event:
    duration, args = int(Decimal(entry["dur"]) * 1000), entry.get("args", {})
    return Event(entry.get("cat", ""), unquote(entry["name"]), *_place(entry), duration, args)


def _place(entry: dict[str, Any]) -> tuple[tuple[Any, Any], int]:
    return (entry["pid"], entry["tid"]), int(Decimal(entry["ts"]) * 1000)


def _nest(events: Iterable[Event]) -> None:
    """Not with a stack, since a range overlaps the Python calls that open and close it."""
    running: dict[object, tuple[Event, ...]] = defaultdict(tuple)
    for event in events:
        event.enclosing = tuple(
            outer for outer in running[event.thread] if event.start < outer.start + outer.duration
        )
        if event.category in _RANGES:
            running[event.thread] = (*event.enclosing, event)


def _find_launchers(kernels: list[Event], operators: list[Event], launches: list[Event]) -> None:
    """By the operator's id where there is one, since launches are timed by another clock."""
    operator_of = {e.args["External id"]: e for e in operators if e.args.get("External id")}
    launch_of = {launch.args.get("correlation"): launch for launch in launches}
    for kernel in kernels:
        external, own = kernel.args.get("External id"), kernel.args.get("correlation")
        # For a kernel outside any operator, some profilers repeat its own id.
        if external != own and (operator := operator_of.get(external)):
            kernel.enclosing, kernel.thread = (*operator.enclosing, operator), operator.thread
        elif launch := launch_of.get(own):
            kernel.enclosing, kernel.thread = launch.enclosing, launch.thread
        else:
            kernel.thread = -1, -1


def _find_origins(operators: list[Event], arrows: list[dict[str, Any]]) -> None:
    """The profiler draws an arrow from each operator to its node, by their sequence number."""
    at = {(operator.thread, operator.start): operator for operator in operators}
    tails = {arrow["id"]: at.get(_place(arrow)) for arrow in arrows if arrow["ph"] == "s"}
    for arrow in arrows:
        if arrow["ph"] == "f" and (head := at.get(_place(arrow))):
            nodes = [event for event in (*head.enclosing, head) if event.is_backward_node]
            if nodes and (tail := tails.get(arrow["id"])) and tail.start < nodes[-1].start:
                nodes[-1].origin = tail
