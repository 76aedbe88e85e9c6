"""`pbtwist compact` has a collector do its outstanding compaction now, through the API."""

import json
from urllib.parse import quote

import click

from pbtwist.cli.api_client import ApiClient, calls_api, complete_table
from pbtwist.core.text import counted


@click.command()
@click.argument("table", required=False, shell_complete=complete_table)
@calls_api
def compact(client: ApiClient, table: str | None) -> None:
    """Put all rows, or those of TABLE, in order of series now, and wait until that is done.

    The collector does this by itself in the background. It makes rows smaller and queries faster, and changes no
    answer.
    """
    with client.call("POST", f"table/{quote(table, safe='')}/compact" if table else "compact") as response:
        rows = json.load(response)["rows"]
    click.echo(f"Rewrote {counted(rows, 'row')}" if rows else "Nothing was left to compact")
