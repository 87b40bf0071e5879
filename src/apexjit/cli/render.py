"""Print a report, for a person or as JSON."""

import json
import sys
import textwrap
from typing import TYPE_CHECKING, NoReturn

import click

from apexjit.doctor.report import Finding, Report

if TYPE_CHECKING:
    from rich.console import Console

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_WIDEST_PROSE = 100


def finish(report: Report, as_json: bool) -> NoReturn:
    """Print the report on standard output and exit with its status."""
    if as_json:
        click.echo(json.dumps(report.as_json(), indent=2))
    else:
        show(report)
    sys.exit(report.exit_status)


def show(report: Report, *, stderr: bool = False) -> None:
    # Imported here because it is a fifth of the start-up time, which JSON does not need.
    from rich.console import Console

    # Commands and quoted lines are never wrapped, so that they can be copied.
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    width = max((len(label) for label, _ in report.overview), default=0)
    previous = None
    for label, text in report.overview:
        console.print(("" if label == previous else label).ljust(width + 2), style="bold", end="")
        _line(console, text)
        previous = label
    if report.overview:
        console.print()
    for finding in report.findings:
        _show_finding(console, finding)
        console.print()
    if report.cause == "none":
        warned = any(finding.severity == "warning" for finding in report.findings)
        verdict = "No errors found; see the warnings above." if warned else "No problem found."
        _line(console, verdict, "bold green")
    else:
        _line(console, f"Cause: {report.cause}", "bold")


def printable(text: str) -> str:
    """`text` with nothing in it that a terminal would obey."""
    return "".join(each if each.isprintable() else " " if each.isspace() else "?" for each in text)


def _show_finding(console: "Console", finding: Finding) -> None:
    _line(console, f"{finding.severity}: {finding.cause}", _STYLES[finding.severity])
    _prose(console, finding.summary, "  ")
    width = max((len(str(each.line)) for each in finding.evidence if each.line), default=0)
    for evidence in finding.evidence:
        _line(console, f"    {evidence.line or '':>{width}} | {evidence.text}", "dim")
    for fix in finding.fixes:
        _prose(console, fix.text, "  - ")
        if fix.command:
            _line(console, f"      {fix.command}", "green")


def _prose(console: "Console", text: str, lead: str) -> None:
    for line in textwrap.wrap(
        text,
        max(min(console.width, _WIDEST_PROSE), 40),
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    ):
        _line(console, line)


def _line(console: "Console", text: str, style: str | None = None) -> None:
    encodable = printable(text).encode(console.encoding, "replace").decode(console.encoding)
    console.print(encodable, style=style)
