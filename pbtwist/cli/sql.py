"""`pbtwist sql` has the API answer one SELECT, and prints the answer as a table, JSON or CSV."""

import sys
from collections.abc import Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

import click

from pbtwist.cli.answers import JsonNumber, decoded, in_words, local_times, print_csv, print_json, rounded
from pbtwist.cli.api_client import ApiClient, calls_api, pieces
from pbtwist.cli.grid import show_grid
from pbtwist.core.errors import SetupError
from pbtwist.query.times import EPOCH

_SHORT_DIGITS = 12


@click.command(context_settings={"ignore_unknown_options": True})  # A statement may start with a -- comment.
@click.argument("text")
@click.option("--format", "-f", "style", type=click.Choice(["table", "json", "csv"], case_sensitive=False),
              default="table", help="An aligned table, a JSON object a line, or CSV.")  # fmt: skip
@calls_api
def sql(client: ApiClient, text: str, style: str) -> None:
    """Ask in SQL: one SELECT, in DuckDB's dialect. With - for TEXT, it is read from standard input.

    The end of a table's or a column's name will do, if only one ends that way. A time without a zone is in UTC.

    \b
    pbtwist sql "SELECT name, avg(cpu_percent) FROM Router GROUP BY ALL"
    pbtwist sql "SELECT T, sum(rate) * 8 AS bps FROM rates('ports', 'in_octets', '5m') GROUP BY T ORDER BY T"
    """
    body = {"sql": _standard_input() if text == "-" else text}
    if style == "csv":
        with client.call("POST", "sql?format=csv", body) as response:
            count = print_csv(response)
    elif style == "json":
        count = print_json(client.rows(body, "sql"))
    else:
        with client.call("POST", "sql?with=columns", body) as response:
            answer = decoded(b"".join(pieces(response)).decode())
            if count := len(answer["value"]):
                _show(answer["columns"], answer["value"])
    if not count:
        click.echo("No rows.", err=True)


def _standard_input() -> str:
    data = sys.stdin.buffer.read()
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError:
        raise SetupError("the statement is not UTF-8 text; save it as UTF-8") from None


def _show(columns: Sequence[dict[str, str]], rows: Sequence[dict[str, Any]]) -> None:
    texts, right = [], []
    for place, column in enumerate(columns):
        values = [row.get(column["name"]) for row in rows]
        if numbers := [value for value in values if isinstance(value, JsonNumber)]:
            right.append(place)
        if column["type"] == "TIMESTAMP WITH TIME ZONE" and all("1970" <= (each or "2") < "9999" for each in values):
            texts.append(local_times([each and _microseconds(each) for each in values]))
        else:
            is_quotient = column["type"] == "DOUBLE" and any(map(_is_long, numbers))
            texts.append(list(map(rounded if is_quotient else in_words, values)))
    show_grid([column["name"] for column in columns], list(zip(*texts, strict=True)), right)


def _microseconds(moment: str) -> int:
    return (datetime.fromisoformat(moment) - EPOCH) // timedelta(microseconds=1)


def _is_long(number: str) -> bool:
    """A double that fills nearly all its digits has most likely come from a division."""
    return len(Decimal(number).normalize().as_tuple().digits) > _SHORT_DIGITS
