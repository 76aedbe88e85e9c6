"""`pbtwist query` asks the API a question, and prints the answer as a table, JSON or CSV."""

import json
import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import click

from pbtwist.cli.api_client import ApiClient, calls_api, complete_column, pieces
from pbtwist.cli.grid import local_time, show_grid
from pbtwist.cli.selection import ListCommand, Selection, selects_rows
from pbtwist.core.text import printable_lines
from pbtwist.query.fields import EVERY_COLUMN, SelectedField, parse_field, split_fields


class _JsonNumber(str):
    """This is a number as the JSON spelled it, so that no digit is lost."""


@click.command(cls=ListCommand)
@selects_rows("10m")
@click.option("--sort", multiple=True, metavar="FIELD...", shell_complete=complete_column, help="[default: by time]")
@click.option("--descending", "-r", is_flag=True, help="Sort downwards.")
@click.option("--top", type=click.IntRange(1), help="Keep this many groups, those that rank highest.")
@click.option("--format", "-f", "style", type=click.Choice(["table", "json", "csv"]), default="table",
              help="An aligned table, a JSON object a line, or CSV.")  # fmt: skip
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
    count = 0
    if style == "csv":
        with client.call("POST", "query?format=csv", body) as response:
            count = -1
            for data in pieces(response):
                count += data.count(b"\n")
                if sys.stdout.isatty():
                    text = data.decode("utf-8", "surrogateescape").replace("\r\n", "\n")
                    data = printable_lines(text).encode("utf-8", "surrogateescape")
                sys.stdout.buffer.write(data)
    elif style == "json":
        for row in client.rows(body):
            count += 1
            # Outside its strings a row is printable, and inside them JSON has its own escapes.
            sys.stdout.write((row if row.isprintable() else "".join(map(_escaped, row))) + "\n")
    else:
        decode = json.JSONDecoder(parse_int=_JsonNumber, parse_float=_JsonNumber).decode
        if rows := [decode(row) for row in client.rows(body)]:
            _show(_shown(selection.fields, rows), rows)
        count = len(rows)
    if not count:
        _explain_nothing(client, selection)


def _escaped(character: str) -> str:
    return character if character.isprintable() else json.dumps(character)[1:-1].replace("\x7f", "\\u007f")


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
            columns.append(_times(values))
            continue
        if any(isinstance(value, _JsonNumber) for value in values):
            right.append(place)
        columns.append([_rounded(value) if field.is_quotient else _text(value) for value in values])
    show_grid([field.key for field in fields], list(zip(*columns, strict=True)), right)


def _times(values: Sequence[str | None]) -> list[str]:
    times = {value: int(value) for value in values if value}
    steps = (("seconds", 1_000_000), ("milliseconds", 1000), ("microseconds", 1))
    precision = next(name for name, step in steps if not any(time % step for time in times.values()))
    texts = {value: local_time(time, precision) for value, time in times.items()}
    return [texts[value] if value else "" for value in values]


def _rounded(value: object) -> str:
    """Round a quotient, whose last digits say nothing and hide its size."""
    if not isinstance(value, _JsonNumber):
        return _text(value)
    number = Decimal(value)
    return f"{number:.3f}" if not number or 0.1 <= abs(number) < 1e20 else f"{number:.3g}"


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, dict):
        return " ".join(f"p{key}={_text(item)}" for key, item in value.items())
    return "" if value is None else json.dumps(value)


def _explain_nothing(client: ApiClient, selection: Selection) -> None:
    span = client.table(selection.table, span=True)["span"]
    hint = "" if selection.body["start_time"] == 0 else "; see --last, --start-time and --all"
    where = (
        f"The table's are from {local_time(span[0])} to {local_time(span[1])}{hint}." if span else "The table has none."
    )
    click.echo(f"No rows. {where}", err=True)
