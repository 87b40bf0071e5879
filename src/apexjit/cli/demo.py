"""`apexjit demo`: train a small language model through Apex's API, and show how it went."""

import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from apexjit.cli.render import printable
from apexjit.doctor.report import InputError

if TYPE_CHECKING:
    from apexjit.demo.training import Progress

_CHART_ROWS, _CHART_WIDTH = 8, 40
_SAMPLE_BYTES = 140


@click.command()
@click.argument("file", required=False, type=click.Path(readable=False, path_type=Path))
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    metavar="N",
    help="How many steps to train. By default, a slow machine stops early.",
)
def demo(file: Path | None, steps: int | None) -> None:
    """Train a small language model through Apex's API.

    It learns from FILE, a text file, or else from the Python language reference.
    """
    # Imported here because `apexjit --help` loads this module, and torch takes seconds.
    from apexjit.demo import text

    try:
        corpus = text.read(file) if file else text.python_reference()
    except text.UnusableText as error:
        raise InputError(str(error)) from error

    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # which nothing here needs
    from apexjit.demo.training import Training, choose_recipe

    recipe = choose_recipe()
    training = Training(corpus, recipe)
    precision = str(recipe.dtype).removeprefix("torch.")
    _row("Text", f"{file or 'the Python language reference'}, {len(corpus):,} characters")
    _row("Model", f"{recipe.layers}-layer transformer, {training.parameters:,} parameters")
    _row("Apex", f"amp {recipe.opt_level} in {precision}, FusedAdam, FusedLayerNorm")
    _row("Device", training.describe_device())
    planned = steps or recipe.steps
    reports = _follow(training.run(steps), planned)
    _chart(reports)
    first, last = reports[0], reports[-1]
    _row("Loss", f"{first.loss:.2f} -> {last.loss:.2f} after step {last.step}")
    if last.step < planned:
        _row("Stopped", f"early, to keep this short; --steps {planned} trains to the end")
    _row("Speed", f"{last.tokens_per_second:,.0f} tokens a second")
    _row("Path", training.describe_path())
    _row("Sample", " ".join(training.sample(_SAMPLE_BYTES).split()))


def _follow(reports: Iterable["Progress"], steps: int) -> list["Progress"]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
    )
    seen = []
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=console.is_terminal) as bar:
        task = bar.add_task("starting", total=steps)
        for report in reports:
            figures = f"loss {report.loss:.2f}  {report.tokens_per_second:,.0f} tokens/s"
            bar.update(task, completed=report.step, description=figures)
            seen.append(report)
    return seen


def _chart(reports: Sequence["Progress"]) -> None:
    last, highest = len(reports) - 1, max(report.loss for report in reports)
    click.echo()
    for index in sorted({row * last // (_CHART_ROWS - 1) for row in range(_CHART_ROWS)}):
        report = reports[index]
        length = round(_CHART_WIDTH * report.loss / highest) if report.loss <= highest else 0
        click.echo(f"  step {report.step:>5}  loss {report.loss:.2f}  {'#' * length}")
    click.echo()


def _row(label: str, text: str) -> None:
    encoding = sys.stdout.encoding
    text = printable(text).encode(encoding, "replace").decode(encoding)
    click.echo(click.style(f"{label:<8}", bold=True) + text)
