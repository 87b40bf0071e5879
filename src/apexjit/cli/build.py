"""`apexjit build`."""

import json
import shlex
from pathlib import Path

import click

from apexjit.cli import building
from apexjit.cli.options import json_option, python_option
from apexjit.cli.render import printable
from apexjit.doctor.live import interpreter
from apexjit.doctor.live.environment import survey
from apexjit.doctor.report import Fix
from apexjit.toolkit.build import Build, new_log
from apexjit.toolkit.downloads import Supply
from apexjit.toolkit.installer import Installer
from apexjit.toolkit.plan import Request, make, prepare
from apexjit.toolkit.source import parse


@click.command()
@click.argument("source")
@click.argument("pip_args", nargs=-1, metavar="[-- PIP ARGS]")
@building.arch_option
@building.mismatch_option
@click.option(
    "--wheel-dir",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    help="Put a wheel for another machine in this folder, and install nothing.",
)
@click.option("--no-fetch", is_flag=True, help="Make do with the toolkits and compilers at hand.")
@click.option("--dry-run", is_flag=True, help="Show the plan, and change nothing.")
@click.option("-v", "--verbose", is_flag=True, help="Show the build's output as it comes.")
@python_option
@json_option
def build(
    source: str,
    pip_args: tuple[str, ...],
    archs: list[str],
    allow_minor_mismatch: bool,
    wheel_dir: Path | None,
    no_fetch: bool,
    dry_run: bool,
    verbose: bool,
    python: str | None,
    as_json: bool,
) -> None:
    """Build a torch extension with the right toolkit, check it, and install it.

    SOURCE is a folder, an sdist, a requirement or a git URL.
    """
    origin = parse(source)
    environment = survey(interpreter.inspect(python))
    installer = Installer(environment.python, environment.environ, pip_args)
    request = Request(archs, allow_minor_mismatch, for_another_machine=wheel_dir is not None)
    supply = Supply(Fix("Leave out --no-fetch to have it fetched.") if no_fetch else None)
    with building.reporting(environment, as_json, verbose=verbose):
        if dry_run:
            plan = make(environment, request, supply)
            command = installer.wheel(origin.text, wheel_dir or Path("dist"))
            building.announce(plan, stderr=as_json)
            result: dict[str, object] = {"command": command}
            text = f"\n{plan.settings.script('bash')}\n{shlex.join(command)}"
        else:
            plan = prepare(environment, request, supply, installer)
            building.announce(plan)
            outcome = Build(plan, installer, new_log(origin)).run(origin, wheel_dir)
            result, text = outcome.as_json(), outcome.summary()
    if as_json:
        click.echo(json.dumps(plan.as_json() | result, indent=2))
    else:
        click.echo("\n".join(map(printable, text.split("\n"))))
