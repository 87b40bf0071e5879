"""Options that several commands share."""

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
python_option = click.option(
    "--python",
    metavar="PATH",
    help="The interpreter (3.6 or later) or environment to work on. "
    "Default: this one if it has torch, else the active environment's.",
)
