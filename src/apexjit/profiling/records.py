"""The dictionaries, one for each kernel, that Apex's `parse` prints and its `prof` reads."""

import ast
from collections.abc import Iterator
from typing import Any

import click

from apexjit.profiling.arguments import TensorSpec
from apexjit.profiling.calls import Call, calls_in, short_name, uses_tensor_cores
from apexjit.profiling.inputs import HOW_TO_RECORD, UnreadableError
from apexjit.profiling.trace import read_trace

Record = dict[str, Any]


def records_of_trace(text: str) -> list[Record]:
    try:
        trace = read_trace(text)
        timed = [pair for call in calls_in(trace) for pair in _records(call)]
    except UnreadableError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnreadableError(f"has events unlike those of torch's profiler ({error!r}).") from None
    if not timed:
        raise UnreadableError(f"holds no operator and no kernel. {HOW_TO_RECORD}")
    if not any("Input Dims" in operator.args for operator in trace.operators):
        click.echo(f"The trace has no shapes, so FLOPs and bytes are 0. {HOW_TO_RECORD}", err=True)
    return [record for _, record in sorted(timed, key=lambda pair: pair[0])]


def read_records(text: str) -> list[Record]:
    """From the output of `parse`, or from a trace."""
    if not text.lstrip().startswith("{'"):
        return records_of_trace(text)
    records = []
    for number, line in enumerate(text.splitlines(), 1):
        if line.strip():
            if "kDuration" not in (record := dict_literal(line)):
                raise UnreadableError(
                    f"has at line {number} something that `parse` does not print."
                )
            records.append(record)
    return records


def dict_literal(text: str) -> dict[str, Any]:
    """Empty if the text is anything else. Nothing in it is run."""
    try:
        value = ast.literal_eval(text.strip())
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def _records(call: Call) -> Iterator[tuple[int, Record]]:
    described = [_describe(arg) for arg in call.arguments if arg is not None]
    numbers = [] if call.sequence_number is None else [call.sequence_number]
    shared = {
        "layer": call.layers,
        "trace": call.frames,
        "reprMarkers": [repr({"mod": name, "strRepr": s}) for name, s in call.modules if s],
        "marker": [repr({"mod": call.namespace, "op": call.name, "args": described})],
        "seqMarker": [f"{call.event.name}, seq = {number}" for number in numbers],
        "seqId": numbers,
        "altSeqId": [],
        "mod": [call.module or call.namespace],
        "op": [call.name],
        "dir": call.direction,
    }
    # An estimate is for the whole call. On one kernel alone, it leaves the columns' sums right.
    longest = max(call.kernels, key=lambda kernel: kernel.duration)
    for index, kernel in enumerate(call.kernels):
        cost = call.cost if kernel is longest else None
        product = call.cost and call.cost.product_dtype and kernel.category == "kernel"
        record = {
            "kShortName": short_name(kernel),
            "kLongName": kernel.name,
            "kDuration": kernel.duration,
            **shared,
            "subSeqId": index,
            "tid": int(kernel.thread[1]),
            "device": int(kernel.args.get("device", -1)),
            "stream": int(kernel.args.get("stream", -1)),
            "grid": tuple(map(int, kernel.args.get("grid", ()))),
            "block": tuple(map(int, kernel.args.get("block", ()))),
            "tc": 1 if uses_tensor_cores(kernel) else 0 if product else None,
            "flops": cost.flops if cost else 0,
            "bytes": cost.bytes if cost else 0,
        }
        yield kernel.start, record


def _describe(arg: object) -> dict[str, object]:
    if isinstance(arg, TensorSpec):
        dtype = str(arg.dtype).removeprefix("torch.")
        return {"name": "", "type": "tensor", "shape": arg.shape, "dtype": dtype}
    return {"name": "", "type": type(arg).__name__, "value": arg}
