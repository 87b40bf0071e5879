"""Reads what a user hands to the commands, and words its faults."""

import gzip
import json
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

HOW_TO_RECORD = (
    "Run the code under `torch.profiler.profile(record_shapes=True)` and save the trace with "
    "`export_chrome_trace`."
)


class UnreadableError(ValueError):
    """What is wrong with an input, worded to follow its name."""


class _Refusal(click.ClickException):
    exit_code = 2


@contextmanager
def reading(path: str) -> Iterator[str]:
    """The text of a file, or with "-" of standard input. Its faults end the command in one line."""
    name = "Standard input" if path == "-" else repr(path)
    try:
        yield _text(path)
    except UnreadableError as error:
        raise _Refusal(f"{name} {error}") from error


def _text(path: str) -> str:
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise UnreadableError(
            f"cannot be read: {getattr(error, 'strerror', 0) or error}."
        ) from None
    if data.startswith(b"SQLite format 3"):
        raise UnreadableError(f"is an SQLite file, such as nvprof and nsys write. {HOW_TO_RECORD}")
    if not (text := data.decode(json.detect_encoding(data), "replace")).strip():
        raise UnreadableError("is empty.")
    return text
