"""What `env` and `build` share: their options, and how progress and failure are shown."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from apexjit.cli import render
from apexjit.doctor.live.environment import Environment
from apexjit.doctor.report import InputError, Report
from apexjit.toolkit import archs
from apexjit.toolkit.errors import Failure
from apexjit.toolkit.plan import Plan

arch_option = click.option(
    "--arch",
    "archs",
    metavar="LIST",
    multiple=True,
    callback=lambda _context, _option, lists: [
        arch for each in lists for arch in archs.parse(each)
    ],
    help="GPU architectures, such as 8.0,9.0+PTX. "
    "Default: the visible GPUs', or else all that torch and the toolkit support.",
)
mismatch_option = click.option(
    "--allow-minor-mismatch",
    is_flag=True,
    help="If only another minor version of CUDA can be had, get past a project's check of that.",
)


class _Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(render.printable(record.getMessage()), err=True)


@contextmanager
def reporting(
    environment: Environment, as_json: bool, *, verbose: bool = False, stderr: bool = False
) -> Iterator[None]:
    """Show progress on standard error, and end a failure with its report and exit status."""
    logger, handler = logging.getLogger("apexjit.toolkit"), _Progress()
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    logger.addHandler(handler)
    # Unwind as for Ctrl-C, so that compilers are stopped and partial downloads removed.
    handlers = {
        number: signal.signal(number, lambda received, _frame: sys.exit(128 + received))
        for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM))
        if signal.getsignal(number) == signal.SIG_DFL
    }
    try:
        yield
    except Failure as failure:
        report = Report(failure.facts or environment.facts(), failure.findings, failure.overview)
        if stderr and not as_json:
            render.show(report, stderr=True)
            sys.exit(report.exit_status)
        render.finish(report, as_json)
    except OSError as error:
        advice = "APEXJIT_CACHE_DIR and TMPDIR choose where apexjit writes."
        raise InputError(f"{error}. {advice}") from error
    finally:
        logger.removeHandler(handler)
        for number, previous in handlers.items():
            signal.signal(number, previous)


def announce(plan: Plan, *, stderr: bool = True) -> None:
    """Say what was chosen, and any warnings about it."""
    for label, text in plan.overview():
        click.echo(render.printable(f"{label:<10}{text}"), err=stderr)
    for warning in plan.warnings:
        lines = [f"warning: {warning.cause}", f"  {warning.summary}"]
        for fix in warning.fixes:
            lines += [f"  - {fix.text}", *([f"      {fix.command}"] if fix.command else [])]
        for line in lines:
            click.echo(render.printable(line), err=True)
