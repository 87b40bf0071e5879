"""From the output of `parse` to a table."""

import click

from apexjit.profiling.columns import COLUMNS, aligned, as_csv, spaced, tabulate
from apexjit.profiling.inputs import reading
from apexjit.profiling.records import read_records


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("file", default="-")
@click.option(
    "-c",
    "names",
    metavar="COLUMNS",
    default="idx,dir,sub,mod,op,kernel,params,sil",
    show_default=True,
    help=f"Any of {', '.join(COLUMNS)}.",
)
@click.option("--csv", is_flag=True, help="Print CSV.")
@click.option("-w", "width", metavar="WIDTH", type=click.IntRange(0), help="Align the columns.")
def main(file: str, names: str, csv: bool, width: int | None) -> None:
    """Print a row for each kernel in FILE or standard input: `parse`'s output, or a trace."""
    if csv and width:
        raise click.UsageError("Give --csv or -w, not both.")
    try:
        columns = [COLUMNS[name.strip()] for name in names.split(",")]
    except KeyError as error:
        raise click.UsageError(f"No column is named {error}. Use {', '.join(COLUMNS)}.") from None
    with reading(file) as text:
        table = tabulate(read_records(text), columns)
    if not width:
        click.echo(as_csv(table) if csv else spaced(table))
        return
    try:
        click.echo(aligned(table, [column.is_text for column in columns], width))
    except ValueError as error:
        raise click.UsageError(f"-w {width} is too narrow: {error}.") from None
