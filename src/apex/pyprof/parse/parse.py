"""From a trace to a dictionary for each kernel."""

import click

from apexjit.profiling.inputs import reading
from apexjit.profiling.records import records_of_trace


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("file")
def main(file: str) -> None:
    """Print a dictionary for each kernel in FILE, a trace from torch's profiler."""
    with reading(file) as text:
        records = records_of_trace(text)
    for record in records:
        click.echo(ascii(record))
