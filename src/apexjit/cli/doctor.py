"""`apexjit doctor`."""

import click

from apexjit.cli.options import json_option, python_option
from apexjit.cli.render import finish
from apexjit.doctor.live import interpreter
from apexjit.doctor.live.checkup import check


@click.command()
@click.option("--quick", is_flag=True, help="Only read files: import and compile nothing.")
@click.option(
    "--build",
    is_flag=True,
    help="Count every obstacle to building an extension as an error, "
    "and compile a tiny one if there is none.",
)
@json_option
@python_option
def doctor(quick: bool, build: bool, as_json: bool, python: str | None) -> None:
    """Check whether kernels will run and extensions will build."""
    report = check(
        interpreter.inspect(python),
        quick=quick,
        build=build,
        progress=lambda message: click.echo(message, err=True),
    )
    finish(report, as_json)
