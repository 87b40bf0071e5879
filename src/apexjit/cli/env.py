"""`apexjit env`."""

import json
import shlex

import click

from apexjit.cli import building
from apexjit.cli.options import json_option, python_option
from apexjit.doctor.live import interpreter
from apexjit.doctor.live.environment import survey
from apexjit.doctor.report import Fix
from apexjit.toolkit.downloads import Supply
from apexjit.toolkit.installer import Installer
from apexjit.toolkit.plan import Request, prepare
from apexjit.toolkit.shell import SHELLS, login_shell


@click.command()
@click.option("--install", is_flag=True, help="Fetch a toolkit or compiler that is missing.")
@click.option(
    "--shell", type=click.Choice(SHELLS), default=login_shell, help="Default: the login shell."
)
@building.arch_option
@building.mismatch_option
@python_option
@json_option
def env(
    install: bool,
    shell: str,
    archs: list[str],
    allow_minor_mismatch: bool,
    python: str | None,
    as_json: bool,
) -> None:
    """Print the shell settings that select the right toolkit and compiler.

    \b
    bash, zsh:  eval "$(apexjit env)"
    fish:       apexjit env --shell fish | source
    """
    environment = survey(interpreter.inspect(python))
    again = shlex.join(["apexjit", "env", "--install", *(["--python", python] if python else [])])
    supply = Supply(None if install else Fix("Have apexjit fetch it, without root.", again))
    # A report on standard output would be evaluated by the shell.
    with building.reporting(environment, as_json, stderr=True):
        installer = Installer(environment.python, environment.environ)
        plan = prepare(environment, Request(archs, allow_minor_mismatch), supply, installer)
    building.announce(plan)
    click.echo(json.dumps(plan.as_json(), indent=2) if as_json else plan.settings.script(shell))
