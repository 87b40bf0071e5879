"""`apexjit explain`."""

import sys
from io import BufferedReader, RawIOBase
from pathlib import Path
from typing import cast

import click

from apexjit.cli.options import json_option, python_option
from apexjit.cli.render import finish
from apexjit.doctor import logs
from apexjit.doctor.report import InputError, Report

_ELF_MAGIC = b"\x7fELF"


@click.command()
@click.argument("file", default="-")
@json_option
@python_option
def explain(file: str, as_json: bool, python: str | None) -> None:
    """Name the cause in a log or a compiled module.

    FILE is standard input by default. A compiled module (.so) is checked against the
    environment of --python; a log is read by itself.
    """
    if file == "-" and sys.stdin.isatty():
        click.echo("Paste the log, then press Ctrl-D (on Windows, Ctrl-Z and Enter).", err=True)
    try:
        with click.open_file(file, "rb") as opened:
            stream = BufferedReader(cast("RawIOBase", opened))
            if not stream.peek(len(_ELF_MAGIC)).startswith(_ELF_MAGIC):
                report = logs.explain(stream)
            elif Path(file).is_file():
                report = _explain_module(Path(file), python)
            else:
                raise InputError("Give a compiled module by its path, not through a pipe.")
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    finish(report, as_json)


def _explain_module(path: Path, python: str | None) -> Report:
    # Imported here to keep the start-up of the common case, a log, short.
    from apexjit.doctor.binary import explain_module
    from apexjit.doctor.live import environment, interpreter

    return explain_module(path, environment.survey(interpreter.inspect(python)))
