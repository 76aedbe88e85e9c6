"""`pbtwist drop` removes a table through the API, after asking the user."""

from urllib.parse import quote

import click

from pbtwist.cli.api_client import ApiClient, calls_api, complete_table
from pbtwist.cli.grid import local_time
from pbtwist.core.text import printable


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
