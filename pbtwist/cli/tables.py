"""`pbtwist tables` lists the store's tables, and `pbtwist drop` removes one, through the API."""

import json
from typing import Any
from urllib.parse import quote

import click

from pbtwist.cli.api_client import ApiClient, calls_api, complete_table
from pbtwist.cli.grid import local_time, show_grid
from pbtwist.core.text import printable


@click.command()
@click.argument("text", default="", shell_complete=complete_table)
@click.option("--format", "-f", "style", type=click.Choice(["table", "names", "json"]), default="table",
              help="With columns and time spans, just the names, or a JSON object a line.")  # fmt: skip
@calls_api
def tables(client: ApiClient, text: str, style: str) -> None:
    """List the tables, with their columns, tags and time spans, and what identifies their series.

    With TEXT, list those that have it in their name or in a column's.
    """
    every = client.get("tables?with=columns" + ",span" * (style != "names"))
    found = [
        table for table in every if any(text.lower() in each["name"].lower() for each in (table, *table["columns"]))
    ]
    if text and not found:
        raise click.ClickException(f"no table or column has {text!r} in its name")
    if not every:
        click.echo("There are no tables yet. `pbtwist demo` sends some rows, and `pbtwist send` your own.", err=True)
    for number, table in enumerate(found):
        if style == "table":
            click.echo("\n" * bool(number), nl=False)
            _show(table)
        else:
            click.echo(json.dumps(table) if style == "json" else printable(table["name"]))


def _show(table: dict[str, Any]) -> None:
    click.secho(printable(table["name"]), bold=True, fg="cyan")
    click.echo(f"  from {' to '.join(map(local_time, table['span']))}" if table["span"] else "  no rows")
    short = {each["name"]: printable(each["short_name"]) for each in table["columns"]}
    for series in table["series"]:
        keys, tags = (", ".join(map(short.__getitem__, series[part])) for part in ("keys", "tags"))
        click.echo(f"  a series is {keys}" + f"; and {tags}, where counters run side by side" * bool(tags))
    rows = [
        [each["short_name"], ", ".join(each["kinds"]), "tag" if each["index"] else "counter" * each["counter"]]
        for each in sorted(table["columns"], key=lambda column: not column["index"])
        if each["name"] not in ("T", "UUID")
    ]
    show_grid(["column", "type", ""], rows, indent="  ")


@click.command()
@click.argument("table", shell_complete=complete_table)
@click.option("--yes", "-y", is_flag=True, help="Don't ask.")
@calls_api
def drop(client: ApiClient, table: str, yes: bool) -> None:
    """Remove a table and all its rows, for good.

    The tables of its sub-messages stay. It comes back, empty, if messages of its type still arrive.
    """
    found = client.table(table, span=True)
    name = printable(found["name"])
    if not yes:
        rows = f"its rows from {' to '.join(map(local_time, found['span']))}" if found["span"] else "no rows"
        click.confirm(f"Drop {name}, with {rows}?", abort=True, err=True)
    with client.call("DELETE", f"table/{quote(found['name'], safe='')}"):
        click.echo(f"Dropped {name}")
