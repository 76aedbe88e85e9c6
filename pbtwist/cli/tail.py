"""`pbtwist tail` prints rows as they are stored, through the collector's control socket."""

import json
import re
from pathlib import Path
from typing import Any

import click

from pbtwist.cli.control import Control, data_dir_option, json_option, sender_option
from pbtwist.cli.grid import local_time
from pbtwist.core.text import printable


@click.command()
@click.argument("table", required=False)
@sender_option
@click.option("--count", "-n", type=click.IntRange(1), help="Stop after this many rows.")
@json_option
@data_dir_option
def tail(table: str | None, sender: str | None, count: int | None, as_json: bool, data_dir: Path) -> None:
    """Show rows as they are stored.

    TABLE is a table's name, the end of one, or a pattern with *. If rows come faster than they are read, some are
    skipped here, and the collector is not slowed.
    """
    shown = 0
    with Control(data_dir, "tail", table=table, sender=sender) as control:
        control.receive()
        click.echo("Waiting for rows. Ctrl-C stops.", err=True)
        for reply in control:
            rows = reply["rows"][: count and count - shown]
            if rows:
                click.echo("\n".join(json.dumps(row) if as_json else _line(**row) for row in rows))
            if (shown := shown + len(rows)) == count:
                return
            if reply["skipped"]:
                click.echo(f"({reply['skipped']:,} rows skipped)", err=True)


def _line(table: str, row: dict[str, Any]) -> str:
    head = f"{local_time(row.pop('T'), 'milliseconds')} {row.pop('Source')} {table.removeprefix('StatTable.')}"
    values = (f"{name}={_word(value)}" for name, value in row.items())
    return f"{click.style(head, dim=True)} {printable(' '.join(values))}"


def _word(value: object) -> str:
    is_plain = isinstance(value, str) and re.fullmatch(r"[\w./:+-]+", value)
    return str(value) if is_plain else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
