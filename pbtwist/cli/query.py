"""`pbtwist query` asks the API a question, and prints the answer as a table, JSON or CSV."""

from collections.abc import Sequence
from typing import Any

import click

from pbtwist.cli.answers import JsonNumber, decoded, in_words, local_times, print_csv, print_json, rounded
from pbtwist.cli.api_client import ApiClient, calls_api, complete_column
from pbtwist.cli.grid import show_grid
from pbtwist.cli.selection import ListCommand, Selection, selects_rows
from pbtwist.core.text import printable
from pbtwist.query.fields import EVERY_COLUMN, SelectedField, parse_field, split_fields


@click.command(cls=ListCommand)
@selects_rows("10m")
@click.option("--sort", multiple=True, metavar="FIELD...", shell_complete=complete_column, help="[default: by time]")
@click.option("--descending", "-r", is_flag=True, help="Sort downwards.")
@click.option("--top", type=click.IntRange(1), help="Keep this many groups, those that rank highest.")
@click.option("--format", "-f", "style", type=click.Choice(["table", "json", "csv"], case_sensitive=False),
              default="table", help="An aligned table, a JSON object a line, or CSV.")  # fmt: skip
@calls_api
def query(
    client: ApiClient, selection: Selection, sort: Sequence[str], descending: bool, top: int | None, style: str
) -> None:
    """Ask about the rows of a table, by default those of the last 10 minutes.

    The end of a table's or a column's name will do, if only one ends that way.

    \b
    pbtwist query ingress_stats --last 1h --where 'if_name=xe-*'
    pbtwist query ingress_stats -s T=60 if_name 'RATE(if_octets) * 8 AS bps' --top 5
    """
    body = selection.body | {"sort_fields": split_fields(sort), "sort": 1 + descending, "top": top}
    if style == "csv":
        with client.call("POST", "query?format=csv", body) as response:
            count = print_csv(response)
    elif style == "json":
        count = print_json(client.rows(body))
    else:
        if rows := [decoded(row) for row in client.rows(body)]:
            _show(_shown(selection.fields, rows), rows)
        count = len(rows)
    if not count and selection.has_default_range:
        click.echo("Only the last 10 minutes were read; see --last, --start-time and --all.", err=True)


def _shown(texts: Sequence[str], rows: Sequence[dict[str, Any]]) -> list[SelectedField]:
    """Return the table's columns. `*` stands for all else that the rows have, but the UUID."""
    fields = [parse_field(text) for text in dict.fromkeys(texts)]
    named = {"UUID", *(field.key for field in fields)}
    keys = dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row)
    others = [SelectedField(key, key) for key in keys if key not in named]
    return [each for field in fields for each in (others if field.key == EVERY_COLUMN else [field])]


def _show(fields: Sequence[SelectedField], rows: Sequence[dict[str, Any]]) -> None:
    columns, right = [], []
    for place, field in enumerate(fields):
        values = [row.get(field.key) for row in rows]
        if field.is_time:
            columns.append(local_times(values))
            continue
        if any(isinstance(value, JsonNumber) for value in values):
            right.append(place)
        columns.append([rounded(value) if field.is_quotient else in_words(value) for value in values])
    show_grid([field.key for field in fields], list(zip(*columns, strict=True)), right)
    for field in fields:
        if field.is_aggregate and not any(field.key in row for row in rows):
            names = " or ".join(dict.fromkeys(each.name for each in field.operands))
            zero = ", or a divisor is zero" * bool(field.formula and field.is_quotient)
            click.echo(printable(f"{field.key} is empty: {names} has too few numbers in these rows{zero}."), err=True)
