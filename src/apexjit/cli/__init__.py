"""The `apexjit` command. Each subcommand is the module of its name, imported only when used."""

import importlib
import importlib.util
import shlex
import sys

import click

from apexjit import __version__
from apexjit.doctor.report import InputError

_COMMANDS = ("doctor", "explain", "env", "build", "demo")
_NOT_ON_CONDA_FORGE = ("ahocorasick_rs", "pydemumble")


class _Refusal(click.ClickException):
    exit_code = 2


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        # The apexjit-doctor distribution ships without some of them.
        return [name for name in _COMMANDS if importlib.util.find_spec(f"{__name__}.{name}")]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        return getattr(importlib.import_module(f"{__name__}.{cmd_name}"), cmd_name)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except InputError as error:
            from apexjit.cli.render import printable

            raise _Refusal(printable(str(error))) from error
        except ModuleNotFoundError as error:
            if error.name not in _NOT_ON_CONDA_FORGE:
                raise
            install = shlex.join([sys.executable, "-m", "pip", "install", *_NOT_ON_CONDA_FORGE])
            raise _Refusal(f"Explaining a failure needs {error.name}. Run: {install}") from error


@click.group("apexjit", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="apexjit")
def main() -> None:
    """NVIDIA Apex with nothing to build, and a doctor for torch CUDA extensions."""
