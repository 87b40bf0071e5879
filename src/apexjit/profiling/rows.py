"""Sums the calls of each operator, and compares their time with the hardware's limit."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from apexjit.profiling import limits
from apexjit.profiling.calls import Call, uses_tensor_cores


@dataclass(frozen=True)
class Row:
    """All the calls of one operator, in one class of module and one direction."""

    direction: str  # "fprop" or "bprop"
    module: str  # the innermost module or optimizer; "apex." starts the names of Apex's modules
    op: str
    calls: int
    seconds: float
    flops: int | None  # None without an estimate
    bytes: int | None
    of_limit: float | None  # the time that the hardware needs at least, over `seconds`
    bound: limits.Bound | None


def rows_of(calls: Iterable[Call]) -> list[Row]:
    """The slowest first."""
    groups = defaultdict(list)
    for call in calls:
        groups[call.direction, call.module, call.name, call.cost is None].append(call)
    rows = [_row(group) for group in groups.values()]
    return sorted(rows, key=lambda row: -row.seconds)


def device_of(call: Call) -> torch.device:
    kernel = call.kernels[0]
    if kernel.is_operator:
        return torch.device("cpu")
    return torch.device("cuda", kernel.args.get("device", 0))


def _row(calls: list[Call]) -> Row:
    first, seconds = calls[0], sum(call.duration for call in calls) / 1e9
    flops = size = of_limit = bound = None
    if estimated := [(call, call.cost) for call in calls if call.cost]:
        flops, size = sum(c.flops for _, c in estimated), sum(c.bytes for _, c in estimated)
        floors = [
            limits.floor(cost, device_of(call), any(map(uses_tensor_cores, call.kernels)))
            for call, cost in estimated
        ]
        if seconds and None not in floors:
            of_limit = sum(floor for floor, _ in filter(None, floors)) / seconds
            _, bound = max(filter(None, floors))
    return Row(
        first.direction, first.module, first.name, len(calls), seconds, flops, size, of_limit, bound
    )
