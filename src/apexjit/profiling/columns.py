"""The columns of Apex's `prof`, and its three layouts."""

import csv
import io
from collections.abc import Callable, Sequence
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from apexjit.profiling.inputs import UnreadableError
from apexjit.profiling.records import Record, dict_literal

Table = list[list[str]]

_NARROWEST = 8  # for a column of text


class Column(NamedTuple):
    header: str
    value: Callable[[Record], object]
    is_text: bool = False  # so it may be cut to fit


def _joined(key: str, separator: str = ",") -> Callable[[Record], str]:
    return lambda record: separator.join(map(str, record[key]))


def _parameters(record: Record) -> str:
    arguments = dict_literal(record["marker"][0]).get("args", ()) if record["marker"] else ()
    return ",".join(map(_parameter, arguments)).replace(" ", "")


def _parameter(arg: dict[str, Any]) -> str:
    return f"{arg['dtype']}{list(arg['shape'])}" if "shape" in arg else str(arg["value"])


def _last_frame(record: Record) -> str:
    return PureWindowsPath(record["trace"][-1]).name if record["trace"] else ""  # either slash


COLUMNS = {
    "idx": Column("Idx", lambda record: record["idx"]),
    "seq": Column("SeqId", _joined("seqId")),
    "altseq": Column("AltSeqId", _joined("altSeqId")),
    "tid": Column("TId", lambda record: record["tid"]),
    "layer": Column("Layer", _joined("layer", ":"), is_text=True),
    "trace": Column("Trace", _last_frame, is_text=True),
    "dir": Column("Direction", lambda record: record["dir"]),
    "sub": Column("Sub", lambda record: record["subSeqId"]),
    "mod": Column("Module", _joined("mod"), is_text=True),
    "op": Column("Op", _joined("op"), is_text=True),
    "kernel": Column("Kernel", lambda record: record["kShortName"], is_text=True),
    "params": Column("Params", _parameters, is_text=True),
    "sil": Column("Sil(ns)", lambda record: record["kDuration"]),
    "tc": Column("TC", lambda record: record.get("tc")),
    "device": Column("Device", lambda record: record["device"]),
    "stream": Column("Stream", lambda record: record["stream"]),
    "grid": Column("Grid", _joined("grid")),
    "block": Column("Block", _joined("block")),
    "flops": Column("FLOPs", lambda record: record.get("flops", 0)),
    "bytes": Column("Bytes", lambda record: record.get("bytes", 0)),
}


def tabulate(records: Sequence[Record], columns: Sequence[Column]) -> Table:
    table = [[column.header for column in columns]]
    for number, record in enumerate(records, 1):
        try:
            table.append([_cell(column.value(record | {"idx": number})) for column in columns])
        except (LookupError, TypeError, ValueError) as error:
            raise UnreadableError(f"has a damaged record, number {number} ({error!r}).") from None
    return table


def _cell(value: object) -> str:
    text = "-" if value in (None, "", -1) else str(value)
    return text if text.isprintable() else repr(text)[1:-1]  # nothing for a terminal to obey


def spaced(table: Table) -> str:
    """A space separates columns, so none is left inside one."""
    return "\n".join(" ".join(cell.replace(" ", "_") for cell in row) for row in table)


def as_csv(table: Table) -> str:
    """A cell that a spreadsheet would take for a formula starts with an apostrophe."""
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(
        ["'" * (cell != "-" and cell[0] in "=+-@") + cell for cell in row] for row in table
    )
    return text.getvalue().removesuffix("\n")


def aligned(table: Table, is_text: Sequence[bool], width: int | None = None) -> str:
    """To fit `width`, the widest columns of text are cut. Numbers never are."""
    sizes = [max(map(len, column)) for column in zip(*table, strict=True)]
    while width is not None and (needed := sum(sizes) + 2 * (len(sizes) - 1)) > width:
        if not (loose := [i for i, size in enumerate(sizes) if is_text[i] and size > _NARROWEST]):
            raise ValueError(f"these columns need a width of {needed}")
        sizes[max(loose, key=sizes.__getitem__)] -= 1
    return "\n".join(
        "  ".join(
            cell[:size].ljust(size) if text else cell.rjust(size)
            for cell, size, text in zip(row, sizes, is_text, strict=True)
        ).rstrip()
        for row in table
    )
